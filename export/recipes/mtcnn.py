"""Build the bundled detector from the weights in facenet-pytorch: python export/recipes/mtcnn.py"""

from importlib.metadata import distribution

import torch
from facenet_pytorch import ONet, PNet, RNet

from demorph_export.checkpoints import allow_pickled_weights
from demorph_export.parity import export_with_parity_check
from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, PartManifest, write_manifest

model_directory = BUNDLED_MODELS_DIRECTORY / "mtcnn"
model_directory.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
dynamic = torch.export.Dim.DYNAMIC
with allow_pickled_weights():
    pnet = PNet()
    rnet = RNet()
    onet = ONet()
for name, network, shapes, dynamic_axes in (
    ("pnet", pnet, [(1, 3, 61, 47), (1, 3, 12, 16), (1, 3, 30, 33)], {2: dynamic, 3: dynamic}),
    ("rnet", rnet, [(5, 3, 24, 24), (1, 3, 24, 24)], {0: dynamic}),
    ("onet", onet, [(5, 3, 48, 48), (1, 3, 48, 48)], {0: dynamic}),
):
    examples = [{"image": torch.rand(shape) * 2 - 1} for shape in shapes]
    print(name, export_with_parity_check(network, examples, model_directory / f"{name}.onnx", [dynamic_axes]))
licence = distribution("facenet-pytorch").read_text("LICENSE.md")
(model_directory / "LICENSE.md").write_text(licence)
write_manifest(
    model_directory,
    PartManifest(
        name="mtcnn",
        licence="MIT",
        source="facenet-pytorch 2.5.3, from Zhang et al. 2016",
        training_data="WIDER FACE and CelebA",
    ),
)
