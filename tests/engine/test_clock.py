def test_it_counts_the_gpus_work_whatever_the_host_takes(in_vllm):
    assert in_vllm("drive_clock.py")[0] == {
        "one graph": [6, 6],
        "a graph for each layer, on a slow host": [13, 13],
        "eager, on a slow host": [13, 13],
        "eager, on a fast host": [97, 97],
    }
