"""A kill is confirmed only when the dead have been reaped, so that no pid file finds one of them."""

from unittest.mock import Mock

from agent_run._supervisor.worker.leftovers import Sweep


def test_init_is_asked_once_all_are_dead_and_only_that_answer_counts():
    reactor, attempt, on_done = Mock(), Mock(), Mock()
    tree = attempt.tree.of_command.return_value
    tree.is_gone.return_value = False
    sweep = Sweep(reactor, attempt, 7, on_done)
    sweep.on_init_done()  # for another sweep of the same command
    assert tree.kill_held.called and not attempt.tell_init.called and not on_done.called

    tree.is_gone.return_value = True
    _, look_again = reactor.call_at.call_args.args
    look_again()
    attempt.tell_init.assert_called_once_with("sweep 7")
    assert not on_done.called

    sweep.on_init_done()
    sweep.on_init_done()
    assert on_done.call_count == 1
