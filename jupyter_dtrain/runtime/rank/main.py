"""Runs one rank: loads the bundle, runs the user's code, saves the results and reports any failure."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import sys
from pathlib import Path

from ..distribute import state
from ..frameworks import safe_points
from ..libraries import main as libraries
from ..protocol import rank_channel
from ..protocol.launch import CHECKPOINTS, DISTRIBUTED_VARIABLE, FINISHED, SECRETS_VARIABLE
from ..protocol.output_paths import OUTPUT_VARIABLE
from ..protocol.rank_channel import SaverFiles
from . import framework_init, multiprocessing_support, stack_server
from .loader import Loader
from .result_saver import ResultSaver

_SECONDS_TO_EXIT = 5  # after a failure; a framework's exit handler may wait for its peers for ever


def run(bundle: Path, root: Path, results: Path, crash_dump: Path) -> int:
    rank, process = int(os.environ["DTRAIN_RANK"]), os.getpid()
    secrets = {name: os.environ[name] for name in os.environ[SECRETS_VARIABLE].split()}
    dump = os.open(crash_dump, os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.enable(dump)
    stack_server.start()
    multiprocessing_support.buffer_lines_in_children()
    saver, is_distributed = None, False
    try:
        loader = Loader(bundle, root, rank)
        loader.prepare()
        framework_init.initialise(bundle)
        libraries.start(ignores_ranks=loader.ignores_ranks)
        if is_distributed := DISTRIBUTED_VARIABLE in os.environ:
            from ..distribute import main as distribute

            distribute.start()
        starts_alike = not is_distributed and loader.starts_alike and _start_alike()
        loader.load(with_entropy=rank == 0 or is_distributed or starts_alike)
        safe_points.start(Path(os.environ[OUTPUT_VARIABLE], CHECKPOINTS), is_rank=True)
        saver = ResultSaver(functools.partial(_save, loader, results, secrets), SaverFiles.beside(crash_dump))
        saver.watch_for_stop()
        _run_code(loader)
        if os.getpid() != process:  # a child that the code forked has run to the end
            return 0
        if is_distributed:
            distribute.finish()
        saver.save()
        os.write(dump, FINISHED.encode())
    except BaseException as error:
        if os.getpid() != process:
            raise
        if is_distributed:
            distribute.let_rank_0_fail_first(rank)
        from ..diagnostics.failures import FailureDescriber
        from ..system.log_masking import Masker

        os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # or Ray repeats the error for each unread result
        if saver:
            saver.announce()
        describer = FailureDescriber(bundle, root, Masker(secrets.values()))
        rank_channel.report("failure", **describer.exception(rank, error))
        rank_channel.flush()
        if saver:  # after the report, so that the other ranks are stopped meanwhile
            saver.try_to_save()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)
        return 1
    return 0


def _start_alike() -> bool:
    from ..libraries.worlds import random_state

    return random_state.start_alike()


def _save(loader: Loader, folder: Path, secrets: dict[str, str], is_cut_short: bool) -> None:
    with state.local_work():  # the other ranks may have failed, or be anywhere in their code
        loader.save_results(folder, secrets, is_cut_short)


def _run_code(loader: Loader) -> None:
    try:
        loader.run()
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    if "matplotlib.pyplot" in sys.modules:
        from .display import show_open_figures

        show_open_figures()
