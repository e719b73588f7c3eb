"""A line on how to read each score."""

import re

from common.runs.scores import Evaluation

_OF_THIS_NETWORK = "It compares only with scores of the same network and sample count."
_LINES = {
    r"fid_g": "How far single generated poses are from real ones. Lower is better.",
    r"fid_k": "How far generated velocities are from real ones. Lower is better.",
    r"fid(_\w+)?|fd_\w+": "The distance between generated and real pictures; 0 is the best. "
    + _OF_THIS_NETWORK,
    r"kid|kd_\w+": "Like the Fréchet distance, but unbiased with few samples. Lower is better.",
    r"is|is_\w+": "Higher where pictures are clearly of some class, and the classes vary.",
    r"precision(_\w+)?": "The share of generated pictures that look real, from 0 to 1.",
    r"recall(_\w+)?": "The share of real pictures that the model covers. Near 0, it lacks variety.",
    r"ppl\w*": "How abruptly pictures change along paths between latents. Lower is smoother.",
    r"explained_variance": "1 predicts held-out motion exactly; 0 is no better than the mean pose.",
    r"var_[gk]": "How much the generated motion varies. It should be near that of real takes.",
    r"cross_var": "How much samples for the same sound differ. Near 0, they are all alike.",
}


def how_to_read(name: str, evaluations: list[Evaluation]) -> str:
    for pattern, line in _LINES.items():
        if re.fullmatch(pattern, name):
            return line
    for goal in (evaluation.ranking for evaluation in evaluations):
        if goal.score == name:
            better = "Higher" if goal.higher_is_better else "Lower"
            return f"{better} is better. It chooses the best checkpoint."
    return "The program's own measure. It does not choose the best checkpoint."
