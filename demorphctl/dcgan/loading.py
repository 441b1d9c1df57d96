"""Selection of the class that runs an exported demorpher."""

from demorphctl.dcgan.demorpher import Demorpher
from demorphctl.dcgan.standard import StandardDemorpher
from demorphctl.faces.embedding import EmbeddingModel
from demorphctl.models.manifest import DemorpherManifest, Model
from demorphctl.models.runtime import Runtime

type AnyDemorpher = Demorpher | StandardDemorpher


def load_demorpher(model: Model, runtime: Runtime, search_encoder: EmbeddingModel | None = None) -> AnyDemorpher:
    """Load `model` into `runtime`. `search_encoder` is an encoder that the caller runs on the same faces."""
    if model.get_manifest(DemorpherManifest).mode == "both":
        return StandardDemorpher(model, runtime, search_encoder)
    return Demorpher(model, runtime)
