"""Giving a service that is under way a new version."""

from datetime import datetime

from gpufleet.planning.services.replicas import replica_spec
from gpufleet.records.service import Group, Publication, ServiceRecord, Version
from gpufleet.spec.runs import ServiceSpec
from gpufleet.spec.schedules import next_start


def as_update(
    service: ServiceRecord,
    before: ServiceSpec,
    after: ServiceSpec,
    version: Version,
    now: datetime,
    *,
    restart: bool = False,
) -> ServiceRecord:
    """A group keeps its revision, and so its replicas, unless what they run has changed."""
    running = service.version

    def unchanged(group: Group) -> bool:
        was = running.group(group.name)
        return (
            was is not None
            and (was.router, was.needs) == (group.router, group.needs)
            and replica_spec(before, group.name) == replica_spec(after, group.name)
        )

    same = {group.name for group in version.groups if unchanged(group)}
    rewired = (running.tied, running.publication.routed) != (version.tied, version.publication.routed)
    if (
        restart
        or rewired
        or running.bundle != version.bundle
        or (version.tied and len(same) < len(version.groups))
    ):
        same = set()
    kept = {group.name: group.revision for group in running.groups if group.name in same}
    groups = [group.but(revision=kept.get(group.name, group.revision)) for group in version.groups]
    return with_version(service, version.but(groups=groups), now)


def with_version(service: ServiceRecord, version: Version, now: datetime) -> ServiceRecord:
    """The service may have scaled, become ready or been rolled back since the version was planned."""
    running = service.version
    version = version.but(groups=[_continued(group, running.group(group.name)) for group in version.groups])
    revisions = {group.name: group.revision for group in running.groups}
    restarts = any(group.revision != revisions.get(group.name) for group in version.groups)
    works = any(group.proven for group in running.groups)
    fallback = service.fallback or (running if restarts and works else None)
    asleep = bool(running.cron and not service.members and service.not_before and now < service.not_before)
    wanted = version.publication
    return service.but(
        version=version,
        versions=version.number,
        fallback=fallback,
        publication=_meanwhile(service.publication, wanted) if fallback and service.members else wanted,
        failure=None,
        setbacks=0,
        not_before=next_start(version.cron, now) if asleep and version.cron else None,
    )


def _meanwhile(old: Publication, new: Publication) -> Publication:
    """While old replicas take requests, callers find them where they were, and no less guarded."""
    return new.but(
        model=old.model,
        gateway=old.gateway,
        https=old.https,
        strip_prefix=old.strip_prefix,
        auth=old.auth or new.auth,
        routed=old.routed or new.routed,
    )


def _continued(group: Group, was: Group | None) -> Group:
    if was is None:
        return group
    return group.but(
        wanted=group.bounded(was.wanted),
        ready_at=was.ready_at,
        proven=was.proven and was.revision == group.revision,
    )
