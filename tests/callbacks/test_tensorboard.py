import threading

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keras_marl.callbacks import TensorBoard


def test_it_writes_logs_and_norms_against_steps_over_several_fits(trainer, fit, tmp_path):
    board = TensorBoard(tmp_path)
    first, second = fit(4, board), fit(2, board)
    events = EventAccumulator(str(tmp_path)).Reload()
    wanted = ["return", "return/agent", "return/agent_1", "episode_length", "critic_loss/agent"]
    wanted += ["actor_loss/agent", "q_value/agent", "actor_gradient_norm/agent", "steps_per_second"]
    for name in wanted:
        points = events.Scalars(name)
        assert [point.step for point in points] == [6, 12, 18]
        assert [point.value for point in points] == pytest.approx(first[name] + second[name])
    weights = np.concatenate([w.ravel() for w in trainer.critics["agent_1"].get_weights()])
    norm = events.Scalars("critic_weight_norm/agent_1")[-1].value
    assert norm == pytest.approx(np.linalg.norm(weights)) and not events.Tags()["graph"]


def test_it_writes_the_graph_if_asked(fit, tmp_path):
    fit(2, TensorBoard(tmp_path, write_graph=True))
    graph = EventAccumulator(str(tmp_path)).Reload().Graph()
    assert any("While" in node.op for node in graph.node)


def test_a_fit_that_raises_keeps_its_events_and_leaves_no_thread(fit, tmp_path):
    threads = threading.active_count()
    fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (1 - epoch))
    with pytest.raises(ZeroDivisionError):
        fit(8, TensorBoard(tmp_path), fail)
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("return")) == 2
    assert threading.active_count() <= threads
