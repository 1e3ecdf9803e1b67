"""Chooses the models that a step is put to, one after another until one of them answers."""

from collections.abc import Iterator

from chatsvc.domain.parts import files_of
from chatsvc.profiles import Profile
from chatsvc.turns.admission import AdmittedTurn, unsupported_parameter


def candidates(asked: AdmittedTurn, current: AdmittedTurn) -> Iterator[AdmittedTurn]:
    """The turn as it is for each model in order. The `current` one, which took the step before, comes first.

    A model that keeps failing comes last, so it is tried only if no other answers.
    """
    if not asked.profile.fallbacks:
        yield asked
        return
    chain = dict.fromkeys(
        [current.profile, asked.profile, *(it for it in asked.profile.fallbacks if _suits(it, asked))]
    )
    passed_over = []
    for profile in chain:
        if profile.model.health.take_chance():
            yield asked.with_profile(profile)
        else:
            passed_over.append(profile)
    yield from map(asked.with_profile, passed_over)


def _suits(profile: Profile, asked: AdmittedTurn) -> bool:
    """Whether the model takes all that the turn has. One without the tools or the image could only make things up."""
    model, has_image = profile.model.settings, any(file.is_image for file in files_of(asked.question.content))
    is_able = (model.takes_tools or not asked.tools) and (model.takes_images or not has_image)
    return is_able and not unsupported_parameter(profile, asked.options.overrides)
