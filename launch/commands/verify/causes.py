"""From what an audit saw to the likely cause of a difference, with its remedy."""

from common.text import some_of
from launch.commands.verify.audit import Evidence


def likely_cause(evidence: Evidence, *, repeats_itself: bool, after_restart: bool) -> str:
    if not repeats_itself:
        return (
            "two runs on one process differ as well, so something is random without a seed: a "
            "generator made without one, the clock, the order of a set or of a folder's listing. "
            "Draw from the default generators, and sort what you list."
        )
    if names := evidence.tensors_in_a_pass:
        return (
            f"a forward pass changes {some_of(names)}. Each rank runs other micro-batches, so "
            "have the pass call anyrank.report(self.method, rows), and change it in that method."
        )
    if after_restart and evidence.unsaved:
        return evidence.unsaved[0]
    if after_restart and (names := evidence.values_in_a_step):
        return (
            f"{some_of(names)} changes in a step, but no checkpoint holds it. Compute it from "
            "step.index, or keep it in a tensor, a buffer or an object with a state_dict."
        )
    if names := evidence.values_in_a_pass:
        return (
            f"a forward pass changes {some_of(names)}, which then depends on the micro-batches "
            "that came before. Compute it from step.index and micro.index, and draw from the "
            "default generators."
        )
    if names := evidence.values_in_a_preview:
        return f"preview() changes {some_of(names)}, and only on one rank. Have it work on a copy."
    if after_restart and evidence.is_of_script:
        return (
            "some state is not saved. Give it to run.track(), with plain numbers in a dict; "
            "and see that each tracked object's state_dict() holds all that it needs."
        )
    if after_restart:
        return (
            "some state is not saved. Only the trainer's attributes that are tensors or have a "
            "state_dict are, and not those inside lists, dictionaries or other objects."
        )
    if lines := evidence.lines_about_rank:
        return (
            f"the code asks for its rank or the number of processes, at {some_of(lines)}. "
            "Seeds and shares of the data are already taken care of."
        )
    if evidence.is_of_script:
        return (
            "the body of the loop over step.micro_batches() changes something, such as a sum, a "
            "buffer or a generator of your own, though each rank runs it for other micro-batches. "
            "Or code under `if run.is_main` changes the model: put that in run.previewing()."
        )
    return (
        "something depends on the rank, or on what this process did before: seeding by rank, "
        "a sampler or DataLoader of your own, a Dataset that keeps state, or a global variable."
    )
