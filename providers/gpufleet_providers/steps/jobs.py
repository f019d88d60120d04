"""Starting jobs, each at most once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpufleet.agent.protocol import Claim, JobStatus, Launch
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, HostRefused, Unreachable
from gpufleet.planning.calling import proxy_ports
from gpufleet.planning.capacity import Capacity, Misfit, portion_of, take_port
from gpufleet.planning.health import take_healthy
from gpufleet.planning.launch import Surroundings, build_launch, image_for, job_address
from gpufleet.planning.nodes import nodes_of
from gpufleet.planning.services.replicas import host_ports, possible_ports
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import NO_CAPACITY, RunRecord
from gpufleet.spec.configuration import from_stored
from gpufleet.spec.resources import Resources
from gpufleet.spec.runs import JobSpec
from gpufleet.store.project import Store
from gpufleet_providers.proxy.home import ensure_proxy
from gpufleet_providers.steps.collecting import conclude
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.transfers import send_inputs
from gpufleet_providers.steps.volume_mounts import VolumeError, attach_for

RESERVATION_SECONDS = 120


class TurnedAway(GpufleetError):
    """The job's host has said no, so the job has not started."""


def submission_lock(job_id: str) -> str:
    """Held while a job's files are sent, which shows that the update behind it is alive."""
    return f"the submission of job {job_id}"


def spec_of(store: Store, run: RunRecord) -> JobSpec | None:
    """Return a run's resolved spec, which is kept until the run is history."""
    spec = from_stored(store.keys.unseal(run.sealed_spec)) if run.sealed_spec else None
    return spec if isinstance(spec, JobSpec) else None


def job_token(store: Store, run: RunRecord) -> str:
    """Return the token with which a run calls the project's services. It is good for nothing else, nor for longer."""
    # A service's replicas share one, so that its rollouts change no tokens.
    return store.keys.derive(f"calling services {run.public_id}")


def hold(
    context: Context,
    instance: InstanceRecord,
    job_id: str,
    resources: Resources,
    ports: Sequence[int],
    *,
    whole_host: bool,
) -> Claim:
    """Reserve a job's place on a host, going by what the host holds now."""
    agent, capacity = context.agent(instance), Capacity.of_instance(instance)
    assert capacity is not None
    seen = Sighting(instance, utc_now(), agent.status())
    others = [claim for holder, claim in seen.claims.items() if holder != job_id]
    claim = take_healthy(portion_of(resources, capacity, whole_host=whole_host), capacity, others, seen)
    claim = take_port(claim, ports, others)
    if isinstance(claim, Misfit):
        raise HostRefused(f"{instance.name} {claim.reason}.", reason="no_room")
    agent.reserve(job_id, claim, RESERVATION_SECONDS)
    return claim


def hold_places(context: Context, instance: InstanceRecord) -> None:
    """Keep a new host, even one with no idle time to spare, for the jobs that it was rented for."""
    for job in instance.expected:
        run = context.store.runs.get(job.run_id)
        with suppress(HostRefused):
            if run is None:
                # A user's program records its run later. If that program died, the next one needs the room.
                context.agent(instance).reserve(job.job_id, Claim(), RESERVATION_SECONDS)
            elif run.queued and not run.placed and run.find_job(job.job_id):
                hold(
                    context,
                    instance,
                    job.job_id,
                    Resources.from_stored(job.resources),
                    job.ports,
                    whole_host=len(run.jobs) > 1,
                )


def release_places(context: Context, run: RunRecord) -> None:
    """Free what is reserved for a run's unsent jobs now, rather than when the reservations expire."""
    instances = context.store.instances
    unsent = {job.id: job for job in run.jobs if not job.sent}
    places = [(i, job.job_id) for i in instances.live.all() for job in i.expected if job.job_id in unsent]
    places += [
        (i, job.id) for job in unsent.values() if job.instance_id and (i := instances.get(job.instance_id))
    ]
    for instance, job_id in places:
        if instance.phase == "ready":
            with suppress(HostError):
                context.agent(instance).release(job_id)


def hold_all(context: Context, run: RunRecord, spec: JobSpec) -> RunRecord:
    """Claim a place for each job that was assigned to a host before that host was ready."""
    for job, node in zip(run.jobs, nodes_of(spec), strict=True):
        instance = context.store.instances.host_of(job)
        if job.claim is None and instance and instance.phase == "ready" and not job.finished:
            ports = host_ports(run, spec) if image_for(spec, instance, None) else possible_ports(spec)
            claim = hold(context, instance, job.id, node.resources, ports, whole_host=len(run.jobs) > 1)
            run = _change_job(context.store, run, job.placed_on(instance, claim))
    return run


def submit(context: Context, run: RunRecord, job_id: str, spec: JobSpec) -> None:
    """Start one of a run's jobs on the host on its record. Doing so again is harmless."""
    store, job = context.store, run.find_job(job_id)
    if job is None or job.finished or job.accepted_at:
        return
    if proxy_ports(spec) and store.services.keys():
        with suppress(GpufleetError):  # The job itself says so if no proxy comes.
            ensure_proxy(store.home, context.say)
    try:
        status = _send(context, run, job, spec)
    except HostRefused as refusal:
        text = f"{job.instance or 'Its host'} turned {job.name} away. {refusal}"
        if len(run.jobs) == 1:
            store.runs.change(run, lambda r: r if r.ending else r.unplaced().noting(text, utc_now()))
        else:
            # The other nodes know this one's address, so it cannot move. None of them has started.
            _fail(context, run, job, NO_CAPACITY, text)
        raise TurnedAway(text) from None
    except VolumeError as error:
        _fail(context, run, job, "volume_error", str(error))
        raise
    if status:
        store.runs.change(
            run,
            lambda r: r.with_job(
                job_id, lambda j: j.but(accepted_at=j.accepted_at or utc_now()).seen_as(status)
            ),
        )


def _send(context: Context, run: RunRecord, job: JobRecord, spec: JobSpec) -> JobStatus | None:
    store = context.store
    instance = store.instances.host_of(job)
    if instance is None or (instance.phase != "ready" and not job.sent):
        raise HostRefused("It has been given back.", reason="fenced")
    agent = context.agent(instance)
    if job.sent and (known := agent.job(job.id)):
        return known
    launch = _launch(context, hold_all(context, run, spec), job, spec)
    run = store.runs.change(run, lambda r: r if r.ending else r.with_job(job.id, lambda j: j.but(sent=True)))
    if not (marked := run.find_job(job.id)) or not marked.sent:
        return None
    # A delete that cannot reach the host goes by `sent` alone, so it is looked for after that is written.
    if not job.sent and store.instances.latest(instance).leaving:
        raise HostRefused("It is being given back.", reason="fenced")
    try:
        return agent.submit(launch)
    except (HostRefused, Unreachable):
        raise
    except HostError as error:
        if agent.job(job.id) is None:
            _fail(context, run, job, "executor_error", f"{instance.name} could not take the job. {error}")
        raise


def _launch(context: Context, run: RunRecord, job: JobRecord, spec: JobSpec) -> Launch:
    store, rank = context.store, [peer.id for peer in run.jobs].index(job.id)
    instances = [instance for peer in run.jobs if (instance := store.instances.host_of(peer))]
    if len(instances) < len(run.jobs) or any(peer.claim is None for peer in run.jobs):
        raise HostRefused("Another node of the run has lost its host.", reason="no_room")
    sealed_env = instances[rank].sealed_env
    around = Surroundings(
        instances,
        store.settings().default_image,
        fleet_env=store.keys.unseal(sealed_env) if sealed_env else {},
        secrets=store.secrets.values(),
        token=store.keys.derive(f"jupyter {run.id}"),
        service_token=job_token(store, run),
    )
    if run.pod:  # Its claims are in its manifests, and its files follow once it has a container.
        return build_launch(spec, run, rank, around)
    around = replace(around, volumes=attach_for(context, run, job, instances[rank], spec))
    if run.replica and run.replica.peers:
        if (peers := peer_addresses(store, run)) is None:
            raise HostRefused("A replica whose address it needs has lost its host.", reason="no_room")
        around = replace(around, peers=peers)
    if run.bundle:
        around = replace(
            around,
            bundle=send_inputs(context, instances[rank], run.bundle, job.id, with_build=bool(spec.build)),
        )
    if len(run.jobs) > 1:
        around = replace(around, cluster_keys=store.keys.derive_ssh_keys(f"cluster {run.job.id}"))
    return build_launch(spec, run, rank, around)


def peer_addresses(store: Store, run: RunRecord) -> dict[str, str] | None:
    """Return the addresses that a replica's commands name, or None until all those peers have a host."""
    addresses = {}
    for name, place in run.replica.addresses.items() if run.replica else ():
        peer = store.runs.live.get(run.replica.peers[place]) if run.replica else None
        if peer is None or (address := address_of(store, peer.job)) is None:
            return None
        addresses[name] = address
    return addresses


def address_of(store: Store, job: JobRecord) -> str | None:
    """Return where other replicas reach a job."""
    instance = store.instances.host_of(job)
    if instance is None:
        return None
    return job_address(job, instance) if instance.target else "127.0.0.1"


def _change_job(store: Store, run: RunRecord, placed: JobRecord) -> RunRecord:
    return store.runs.change(
        run, lambda r: r.with_job(placed.id, lambda j: j if j.claim or j.finished else placed)
    )


def _fail(context: Context, run: RunRecord, job: JobRecord, reason: str, message: str) -> None:
    """End a job that its host is known not to have."""
    now = utc_now()
    conclude(
        context.store,
        run,
        lambda r: r.with_job(
            job.id, lambda j: j.but(sent=False).ended("failed", reason, message, now)
        ).noting(message, now),
    )
