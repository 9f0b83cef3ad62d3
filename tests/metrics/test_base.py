"""What all metrics have in common."""

from framework.metrics import AverageLoss, Metric, Perplexity, Retrieval


def test_names_set_by_the_class_or_the_instance_are_declared():
    assert Perplexity().declared_names() == ("ppl",)
    assert Retrieval(k=3).declared_names() == ("recall@3", "accuracy@3", "mrr@3", "ndcg@3")


def test_inherited_names_are_not_declared():
    class Subclass(AverageLoss):
        pass

    assert Subclass().declared_names() == ()
    assert Metric().declared_names() == ()
