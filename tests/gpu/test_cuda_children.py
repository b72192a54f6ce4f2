import pytest

pytestmark = pytest.mark.gpu


def test_children_compute_on_the_gpu_of_a_parent_that_waits_with_its_model_on_it(start):
    run = start(
        """
        import torch

        @task(num_gpus=1)
        def scale(weights, factor):
            scaled = weights.cuda() * factor
            log_metrics({"sum": scaled.sum()})
            return scaled

        @task(num_gpus=1)
        def search():
            weights = torch.ones(1000, 1000, device="cuda")
            children = [scale.submit(weights, factor) for factor in (2, 3)]
            for child, factor in zip(children, (2, 3)):
                scaled = child.result()
                assert torch.equal(scaled, weights * factor)
                assert child.metrics() == {"sum": {0: factor * 1e6}}
            return [child.map_index for child in children]

        search()
        """
    )
    assert run.wait() == "success", run.log("search")
    assert run.value("search") == [0, 1]
