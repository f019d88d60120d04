"""What `preview` prints, and how it exits."""

from gpufleet_cli import terminal
from gpufleet_cli.options import PlanFormat
from gpufleet_cli.views.plan_reports import plan_json, plan_markdown
from gpufleet_cli.views.plans import plan_view
from gpufleet_control.plans.reviews import Review

HAS_CHANGES = 2


def preview(review: Review, form: PlanFormat, *, verbose: bool, detailed_exitcode: bool) -> int:
    """Returns the command's exit code."""
    if form == PlanFormat.JSON:
        terminal.print_json(plan_json(review))
    elif form == PlanFormat.MARKDOWN:
        print(plan_markdown(review, verbose=verbose))
    else:
        terminal.show(plan_view(review, verbose=verbose))
    for problem in review.problems:
        terminal.fail(problem)
    if review.problems:
        return 1
    return HAS_CHANGES if detailed_exitcode and (review.acts or review.drift) else 0
