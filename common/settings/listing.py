"""Every setting with its value and meaning, as a file that --config accepts."""

import textwrap

from common.settings.layers import as_layer, show
from common.settings.schema import Section, settings_of


def list_settings(settings: Section) -> str:
    values = as_layer(settings)
    entries = []
    for setting in settings_of(type(settings)):
        meaning = f"{setting.info.description or ''}{' Fixed for a run.' if setting.fixed else ''}"
        comment = textwrap.wrap(meaning.strip(), 98, initial_indent="# ", subsequent_indent="# ")
        entries.append("\n".join([*comment, f"{setting.key}: {show(values[setting.key])}"]))
    return "\n\n".join(entries)
