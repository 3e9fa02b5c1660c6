"""Ablate with each target fitted once and then remembered, for tests that need hundreds of commits and no new fit.

All that follows the fit runs as it does in service: the rechecks, the ledger, the weights and the index.
"""

from dataclasses import replace

import torch

from resect_server.engine import ablate
from resect_server.errors import InvalidRequest

ONLY_OVERLAP = "only the overlap check"
"""The reference of a request that ends as soon as it has passed that."""


def rehearse(folder, patch=setattr):
    """`folder` keeps the fits, for other processes too."""
    examine, cascade, forget = ablate.examine, ablate.cascade, ablate._forget

    def remembered(name, make):
        if not (path := folder / name).exists():
            torch.save(make(), partial := path.with_suffix(".partial"))
            partial.rename(path)
        return torch.load(path, weights_only=False)

    def examined(resident, targets, seed, job):
        return remembered(f"{targets[0].text}-findings", lambda: examine(resident, targets, seed, job))

    def stop_after_overlap(resident, request, *arguments):
        if request.reference == ONLY_OVERLAP:
            raise InvalidRequest(ONLY_OVERLAP)
        return forget(resident, request, *arguments)

    def fitted(resident, draft, request, findings, guard, ids, job):
        def fit():
            passed = cascade(resident, draft, request, findings, guard, ids, job)
            return replace(passed, draft=None), passed.draft.weights.deltas[-1]

        passed, delta = remembered(f"{request.forget_text}-fit", fit)
        return replace(passed, draft=draft.plus(delta, *ids))

    patch(ablate, "examine", examined)
    patch(ablate, "_forget", stop_after_overlap)
    patch(ablate, "cascade", fitted)
    patch(ablate, "SAMPLE_TOKENS", 2)
