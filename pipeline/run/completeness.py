"""The last step of a run: check on the disk that the work which the run has done is really there."""

from pipeline.core.errors import PipelineError
from pipeline.core.records import conversation_id
from pipeline.planning.plan import is_damaged, plan_key, prompt_ids, read_plan
from pipeline.run.job import Job
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder


def check_complete(job: Job) -> None:
    """Raise PipelineError unless every conversation of this run's share is stored or rejected."""
    for dataset in job.datasets:
        folder = Folder(job.out, dataset.name)
        plan = read_plan(folder.path)
        if not plan or is_damaged(folder.path):
            raise PipelineError(
                f"The plan in {folder.path} was damaged or deleted during this run, so work may be missing. Run the "
                "same command again."
            )
        if not plan.has_settings(plan_key(dataset)):
            raise PipelineError(
                f"Another run has drawn the plan of {dataset.name} again, with other settings, so this run's work may "
                "be incomplete. Give every rank the same config and flags, and run them again."
            )
        inventory = take_inventory(folder)
        prompts = filter(job.share.owns, prompt_ids(folder.path, plan.wanted(dataset, job.limit)))
        planned = (conversation_id(prompt, sample) for prompt in prompts for sample in range(dataset.samples))
        if missing := sum(not inventory.settled(conversation) for conversation in planned):
            raise PipelineError(
                f"{missing:,} conversations of {dataset.name} are not in {folder.path}: shards were deleted during "
                "this run, or another run added prompts to the plan. Run the same command again to generate them."
            )
