"""The hidden contributor's rank in a gallery, with a demorpher's output as the probe and with the morph itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError
from demorphctl.evaluation.casework.subject_groups import Demographics, format_group_title, iter_groups
from demorphctl.evaluation.face_embedder import FaceEmbedder, PortraitEmbeddings
from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.metrics.bootstrap import select_group_weights
from demorphctl.evaluation.metrics.output_pairing import compute_rank
from demorphctl.evaluation.paper.measurements import Reconstructor
from demorphctl.evaluation.paper.morph_set import MorphSample, MorphSet
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot
from demorphctl.faces.face import AlignedFace

PHOTO_PROBE_LABEL = "untouched photo"
REPORTED_RANKS = (1, 5, 20)
MAX_PLOTTED_RANK = 100


def add_rank_table(
    results: EvaluationResults,
    morph_set: MorphSet,
    demorphers: Mapping[str, Reconstructor],
    gallery: PortraitEmbeddings,
    reference_paths: Mapping[str, Sequence[Path]],
    demographics: Demographics,
    embedder: FaceEmbedder,
) -> None:
    """Add the identification rates and CMC curves of the hidden contributors in `gallery`.

    A morph's first contributor is its applicant, whose first photo in `reference_paths` is the trusted reference.
    Only the differential `demorphers` are used.
    """
    enrolled_ids = set(gallery.subject_ids)
    samples = [
        sample
        for sample in morph_set.samples
        if sample.subject_ids[0] in reference_paths and sample.subject_ids[1] in enrolled_ids
    ]
    if not samples:
        raise InputError("No morph has its first contributor in --references and its second in --gallery.")
    differential = {label: demorpher for label, demorpher in demorphers.items() if "differential" in demorpher.modes}
    ranks = _compute_ranks(samples, list(differential.values()), gallery, reference_paths, embedder)

    table = results.ensure_table(
        "ranks",
        "Rank of the hidden person",
        f"Among {len(enrolled_ids):,} subjects, with the applicant left out. Sex and ethnicity are the hidden "
        "person's. The last two columns compare rank 1 with the untouched photo's, morph by morph.",
    )
    weights = morph_set.weights[:, [sample.index for sample in samples]]
    hidden_ids = [sample.subject_ids[1] for sample in samples]
    methods = [sample.method for sample in samples]
    plotted_ranks = np.arange(1, min(MAX_PLOTTED_RANK, len(enrolled_ids)) + 1)
    for matcher, matcher_ranks in zip(embedder.embedding_models, ranks, strict=True):
        plots: dict[str, Plot] = {}
        for attribute, label, in_group in iter_groups(methods, hidden_ids, demographics):
            if attribute not in plots:
                title = format_group_title(f"Rank of the hidden person, {matcher}", attribute)
                plots[attribute] = results.add_plot(Plot(title=title, x_label="rank", y_label="found, %", scale="log"))
            group_weights = select_group_weights(weights, hidden_ids, in_group)[:, in_group]
            group_ranks = matcher_ranks[:, in_group]
            for probe_label, probe_ranks in zip([*differential, PHOTO_PROBE_LABEL], group_ranks, strict=True):
                estimates = _estimate_rank_rates(probe_ranks, group_ranks[-1], group_weights)
                table.add_row({"by": attribute, "group": label, "matcher": matcher, "probe": probe_label}, estimates)
                line_label = probe_label if attribute == "all" else f"{probe_label}: {label}"
                cmc_percent = 100 * (probe_ranks <= plotted_ranks[:, None]).mean(axis=1)
                plots[attribute].add_line(line_label, plotted_ranks, cmc_percent)


def _compute_ranks(
    samples: Sequence[MorphSample],
    demorphers: Sequence[Reconstructor],
    gallery: PortraitEmbeddings,
    reference_paths: Mapping[str, Sequence[Path]],
    embedder: FaceEmbedder,
) -> np.ndarray:
    """Return the hidden contributor's rank as [matcher, probe, sample].

    The probes are the output of each of `demorphers`, followed by the morph.
    """
    applicant_ids = sorted({sample.subject_ids[0] for sample in samples})
    paths = [reference_paths[applicant_id][0] for applicant_id in applicant_ids]
    reference_faces = embedder.map_items("Reading references", embedder.read_face, paths)
    references = dict(zip(applicant_ids, reference_faces, strict=True))

    def reconstruct_hidden_face(demorpher: Reconstructor, sample: MorphSample) -> AlignedFace | None:
        reference = references[sample.subject_ids[0]]
        if sample.morph is None or reference is None:
            return None
        return embedder.fit_reconstructed_face(demorpher.reconstruct(sample.morph, reference)[0])

    def rank_sample(sample: MorphSample) -> list[list[float]]:
        applicant_id, hidden_id = sample.subject_ids
        faces = [reconstruct_hidden_face(demorpher, sample) for demorpher in demorphers]
        probes = [embedder.embed_face(face) for face in (*faces, sample.morph)]
        return [
            [
                compute_rank(gallery.compute_scores(matcher, probe), gallery.subject_ids, hidden_id, applicant_id)
                for probe in probes
            ]
            for matcher in embedder.embedding_models
        ]

    return np.array(embedder.map_items("Searching the gallery", rank_sample, samples)).transpose(1, 2, 0)


def _estimate_rank_rates(ranks: np.ndarray, photo_ranks: np.ndarray, weights: np.ndarray) -> dict[str, Estimate]:
    """Return the identification rates of `ranks`, and compare its rank-1 misses with those of `photo_ranks`."""
    estimates = {"morphs": Estimate.from_values(len(ranks), "count")}
    for rank in REPORTED_RANKS:
        estimates[f"rank {rank}"] = Estimate.from_values(rates.compute_mean(ranks <= rank, weights), "share")
    miss_rate = rates.compute_mean(ranks > 1, weights)
    photo_miss_rate = rates.compute_mean(photo_ranks > 1, weights)
    miss_ratio = miss_rate / np.where(photo_miss_rate > 0, photo_miss_rate, np.nan)
    estimates["gain"] = Estimate.from_values(photo_miss_rate - miss_rate, "share")
    estimates["misses left"] = Estimate.from_values(miss_ratio, "share")
    return estimates
