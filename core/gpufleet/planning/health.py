"""Keeping work off GPUs that are faulty."""

from collections.abc import Collection

from gpufleet.agent.protocol import Claim
from gpufleet.planning.capacity import Capacity, Misfit, Portion, take
from gpufleet.planning.sighting import Sighting


def take_healthy(
    portion: Portion | Misfit, capacity: Capacity, others: Collection[Claim], seen: Sighting
) -> Claim | Misfit:
    claim = take(portion, capacity, others)
    if isinstance(portion, Misfit) or not (portion.gpu_count and (faulty := seen.gpu_faults.keys())):
        return claim
    if isinstance(claim, Misfit):
        return Misfit(f"{claim.reason}, and {seen.gpu_problem}", busy=True)
    if not faulty.isdisjoint(claim.gpus):
        claim = take(portion, capacity, [*others, Claim(gpus=list(faulty))])
        if isinstance(claim, Misfit) or not faulty.isdisjoint(claim.gpus):
            return Misfit(f"has too few healthy GPUs free: {seen.gpu_problem}")
    return claim
