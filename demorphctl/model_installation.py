"""The workflow of `model install`: select the installer for a model name or path, and copy the model into a workspace.

This module is above `training`, because the published dc-GAN is converted from PyTorch when it is installed.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from demorphctl.catalog.published_models import AMSL_MODEL_NAME, PUBLISHED_MATCHERS, is_published_demorpher
from demorphctl.errors import InputError, require_extra
from demorphctl.models.manifest import Model
from demorphctl.progress import Progress, ignore_progress
from demorphctl.workspace.model_store import install_model
from demorphctl.workspace.workspace import Workspace


@dataclass(frozen=True)
class ModelRequest:
    """A model to install: its catalog `name`, the local `source` to take it from, or both."""

    name: str | None
    source: Path | None


def parse_model_request(name: str | None, path: Path | None) -> ModelRequest:
    """Interpret the arguments of `model install`, of which at least one is required.

    Without `path`, a `name` that is not in the catalog but exists on disk is the source.
    """
    catalog_names = [*PUBLISHED_MATCHERS, AMSL_MODEL_NAME]
    if name is None and path is None:
        raise InputError(f"Give a model's directory, or one of: {', '.join(catalog_names)}.")
    if name and path is None and name not in catalog_names and Path(name).exists():
        return ModelRequest(None, Path(name))
    return ModelRequest(name, path)


def install_requested_model(workspace: Workspace, request: ModelRequest, progress: Progress = ignore_progress) -> Model:
    """Install the model of `request` into `workspace` and return it. The model is not bound to the workspace."""
    if not is_published_demorpher(request.name, request.source):
        return install_model(workspace, request.name, request.source, progress)
    with require_extra("train"), tempfile.TemporaryDirectory(dir=workspace.ensure_directory("cache")) as temporary:
        from demorphctl.training.published_weights import convert_published_weights

        converted = convert_published_weights(request.source, Path(temporary))
        return install_model(workspace, None, converted.directory)
