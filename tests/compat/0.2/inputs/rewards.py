def odd(completion_ids, bonus, **_):
    return [more + sum(x % 2 for x in ids) for ids, more in zip(completion_ids, bonus)]
