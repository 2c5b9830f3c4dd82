from burnish.experience.buffer import Group, Record


def group(key, rewards=(0.0, 1.0), version=0, priority=None):
    """Its episodes are `key/0`, `key/1` and so on."""
    ids = [f"{key}/{index}" for index in range(len(rewards))]
    episodes = [
        Record(name, name.encode(), version, each, {"of": key}) for name, each in zip(ids, rewards, strict=True)
    ]
    return Group(key, episodes, priority)


def keys(groups):
    return None if groups is None else "".join(each.key for each in groups)


def counts(buffer):
    return {name: count for name, count in buffer.status().items() if count}
