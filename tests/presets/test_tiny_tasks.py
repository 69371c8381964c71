from swe17_jax.presets.tiny_tasks import arithmetic_tasks, careless_demonstrations


def passes(task, files):
    namespace = {}
    exec(files["main.py"], namespace)
    return all(namespace["f"](*case.args) == case.expect for case in task.cases)


def test_every_solution_passes_and_every_bug_fails():
    train, held_out = arithmetic_tasks()
    assert len(held_out) >= 100
    assert not {task.solution["main.py"] for task in train} & {task.solution["main.py"] for task in held_out}
    assert [
        task.id for task in train + held_out if passes(task, task.files) or not passes(task, task.solution)
    ] == []


def test_a_third_of_the_demonstrations_are_right():
    train = arithmetic_tasks()[0]
    assert sum(passes(task, task.solution) for task in careless_demonstrations(train)) == len(train)
