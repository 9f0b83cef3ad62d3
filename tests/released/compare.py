"""Decide which differences between two descriptions from `interface.py` would break a user's code."""

# These facts may gain items. For `required` and `abstract`, a new item is what breaks.
MAY_GROW = {"bases", "choices", "keys"}
MAY_SHRINK = {"required", "abstract"}


def breaks(released, present):
    """Return a line for each entry of the released section that the present section does not honour."""
    problems = []
    for name, facts in released.items():
        if name not in present:
            problems.append(f"{name}: is missing")
            continue
        for fact in sorted({*facts, *(MAY_SHRINK & set(present[name]))}):
            before, now = facts.get(fact), present[name].get(fact)
            if not _honours(fact, before, now):
                problems.append(f"{name}: {fact} was {before}, is {now}")
    return problems


def _honours(fact, before, now):
    if fact in MAY_GROW:
        return set(before) <= set(now or [])
    if fact in MAY_SHRINK:
        return set(now or []) <= set(before or [])
    if fact == "options":
        return now is not None and all(key in now and now[key] == value for key, value in before.items())
    if fact == "arguments":
        return now is not None and takes_the_same_calls(before, now)
    if fact == "value" and now is None:  # The constant has become a property, whose value only an instance shows.
        return True
    return before == now


def takes_the_same_calls(before, now):
    """Return whether `now` keeps the arguments of `before`, and adds only optional ones that shift no position."""
    old_positional, old_keywords = _split(before)
    new_positional, new_keywords = _split(now)
    added = new_positional[len(old_positional) :]
    if new_positional[: len(old_positional)] != old_positional or not set(old_keywords) <= set(new_keywords):
        return False
    if added and "*args" in old_keywords:  # The new argument would take the first of `args`.
        return False
    added += [part for part in new_keywords if part not in old_keywords]
    return all("=" in part or part.startswith("*") for part in added)


def _split(parts):
    """Return the parts whose order matters, and the rest."""
    end = next((index for index, part in enumerate(parts) if part.startswith("*")), len(parts))
    return parts[:end], parts[end:]
