"""Copy the training portraits into one directory per subject.

python export/recipes/collect_portraits.py DATA OUTPUT
"""

import shutil
import sys
from pathlib import Path

from portrait_datasets import list_training_photos

data_directory, output_directory = map(Path, sys.argv[1:])
for subject_id, photos in list_training_photos(data_directory).items():
    (output_directory / subject_id).mkdir(parents=True, exist_ok=True)
    for index, photo in enumerate(photos):
        shutil.copyfile(photo, output_directory / subject_id / f"{index}.jpg")
