from examples.associative_recall import train


def test_a_short_run_learns_to_recall():
    # Naming a sequence's commonest value, whatever the key, is right less than half the time.
    assert train(steps=100, pairs=4, symbols=8) > 0.9
