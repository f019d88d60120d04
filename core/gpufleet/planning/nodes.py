"""The nodes of a run, and the record that a run begins with."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from gpufleet.planning.descriptions import describe_request
from gpufleet.planning.mounts import slots_of
from gpufleet.planning.queue import scheduled
from gpufleet.records.job import JobRecord
from gpufleet.records.run import Repetition, RunRecord
from gpufleet.spec.ports import PortMapping
from gpufleet.spec.resources import Resources
from gpufleet.spec.runs import DevEnvironmentSpec, JobSpec, ServiceSpec


@dataclass(frozen=True)
class Node:
    resources: Resources
    commands: list[str]
    ports: list[PortMapping]
    group: int = 0


def nodes_of(spec: JobSpec) -> list[Node]:
    """Return a run's nodes in rank order."""
    if isinstance(spec, DevEnvironmentSpec):
        return [Node(spec.resources, [], spec.ports)]
    if isinstance(spec, ServiceSpec):
        return [Node(spec.resources, spec.commands, [])]
    if spec.groups is None:
        return [Node(spec.resources, spec.commands, spec.ports)] * spec.nodes
    return [
        Node(group.resources, group.commands, group.ports, index)
        for index, group in enumerate(spec.groups)
        for _ in range(group.nodes)
    ]


def new_run(spec: JobSpec, now: datetime, **fields: Any) -> RunRecord:
    assert spec.name is not None
    nodes = nodes_of(spec)
    jobs = [
        JobRecord(
            id=str(uuid4()),
            name=f"{spec.name}-{rank}-0",
            ports=[(p.local_port, p.container_port) for p in node.ports],
        )
        for rank, node in enumerate(nodes)
    ]
    kinds = [describe_request(node.resources) for node in nodes]
    resources = (
        ", ".join(f"{count} x {kind}" for kind, count in Counter(kinds).items()) if nodes[1:] else kinds[0]
    )
    repetition = Repetition(
        retry_on=list(spec.retry.on_events) if spec.retry else [],
        retry_seconds=spec.retry.duration if spec.retry else 0,
        cron=list(spec.schedule.cron) if spec.schedule else [],
    )
    patience = timedelta(seconds=repetition.retry_seconds)
    run = RunRecord.new(
        spec.name,
        resources,
        now,
        type=spec.type,
        jobs=jobs,
        volumes=[list(slot.names) for slot in slots_of(spec)],
        priority=spec.priority,
        startup_order=spec.startup_order or "any",
        stop_criteria=spec.stop_criteria or "all-done",
        repetition=repetition,
        wait_until=now + patience if "no-capacity" in repetition.retry_on else None,
        **fields,
    )
    return scheduled(run, now) if repetition.cron else run


def free_to_start(run: RunRecord) -> list[JobRecord]:
    """Return the jobs that may leave their gate. None does until all are set up, so all start or none does."""
    if len(run.jobs) == 1 or run.ending or not all(job.ready or job.started_at for job in run.jobs):
        return []
    master, workers = run.jobs[:1], run.jobs[1:]
    turns = {"master-first": [master, workers], "workers-first": [workers, master]}.get(
        run.startup_order, [run.jobs]
    )
    waiting = ([job for job in turn if not job.started_at] for turn in turns)
    return next(filter(None, waiting), [])
