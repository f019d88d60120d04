"""The types of `Project`'s served methods that are slow to import. Only its HTTP form needs them at run time."""

from gpufleet.offers import Offer
from gpufleet.planning.costs import Grouping
from gpufleet.records.metrics import JobMetrics
from gpufleet.spec.runs import TaskSpec
from gpufleet_control.changes import Change, FleetChange, Request, RunChange
from gpufleet_control.reports.costs import CostReport
from gpufleet_control.reports.drift import Drift
from gpufleet_control.reports.fleet_listings import FleetListing
from gpufleet_control.upkeep.reconcile import Report

__all__ = [
    "Change",
    "CostReport",
    "Drift",
    "FleetChange",
    "FleetListing",
    "Grouping",
    "JobMetrics",
    "Offer",
    "Report",
    "Request",
    "RunChange",
    "TaskSpec",
]
