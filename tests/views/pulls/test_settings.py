"""What the cell sets in its process and its libraries is set in the kernel afterwards."""

import pytest

from tests.support.jobs import Gate


def test_the_folder_the_environment_and_the_log(twins):
    twins.write({"runs/a.txt": "a"})
    twins.run("import logging, os, warnings\nos.environ['OLD'], home = '1', os.getcwd()")
    twins.submit(
        """
        os.chdir("runs"); del os.environ["OLD"]
        %env FOLD=2
        os.environ["OUT"] = os.path.abspath("out")
        logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
        logging.info("during"); warnings.filterwarnings("error", "mine")
        """
    )
    twins.run("logging.info('after')")
    twins.agree_on(
        "os.path.relpath('.', home), os.getenv('OLD'), os.environ['FOLD']",
        "os.path.relpath(os.environ['OUT']), open('train.log').read(), warnings.filters[0]",
    )
    twins.submit("os.chdir('..')")
    assert twins.agree_on("os.getcwd() == home")


def test_the_logger_of_your_own_module(twins):
    twins.write({"utils.py": "import logging\nlog = logging.getLogger(__name__)"})
    twins.run("import logging, utils")
    twins.submit("utils.log.setLevel('INFO'); utils.log.addHandler(logging.FileHandler('utils.log'))")
    twins.run("utils.log.info('after')")
    twins.agree_on("utils.log.level, len(utils.log.handlers), open('utils.log').read()")


def test_a_module_s_logger_does_not_bring_the_job_s_other_loggers_back(twins):
    twins.write({"utils.py": "import logging\nlog = logging.getLogger(__name__)"})
    twins.run("import logging, utils\nlogging.getLogger('a' + 'pp').setLevel('ERROR')")
    twins.submit("logging.getLogger('a' + 'pp.data'); name = utils.log.name")
    twins.agree_on("name, logging.getLogger('app').level")


@pytest.mark.slow
def test_the_options_of_libraries_also_of_those_that_the_cell_is_the_first_to_import(twins):
    twins.run("import numpy as np, torch")
    twins.submit(
        """
        import matplotlib.style, pandas as pd
        np.set_printoptions(precision=2); np.seterr(divide="raise")
        torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False); torch.set_printoptions(2)
        pd.options.display.float_format = lambda number: f"<{number}>"
        matplotlib.style.use("ggplot")
        """
    )
    twins.agree_on(
        "str(np.ones(1) / 3), np.geterr(), str(pd.Series([0.5]))",
        "str(matplotlib.rcParams['axes.prop_cycle'])",
        "str(torch.ones(1) / 3), str(torch.get_default_dtype()), torch.is_grad_enabled()",
    )


def test_what_describes_a_node_or_is_secret_stays_in_the_job(notebook, store):
    names = ["MASTER_PORT", "CUDA_VISIBLE_DEVICES", "MY_TOKEN", "FOLD"]
    notebook.run("import os", f"%%dtrain submit\nfor name in {names}: os.environ[name] = name * 2")
    assert notebook.value(f"[name for name in {names} if os.getenv(name) == name * 2]") == ["FOLD"]
    notebook.run("%%dtrain submit --pull x\nx = os.environ['FOLD'] = '3'")
    assert notebook.value("x, os.environ['FOLD']") == ("3", "FOLDFOLD")


@pytest.mark.slow
def test_what_the_user_has_set_meanwhile_is_left_alone(kernel, project):
    gate = Gate(project)
    kernel.run("import os\nvariables = os.environ.update")
    kernel.run(f"%%dtrain submit\n{gate.code}\nos.environ.update(A='job', B='job')")
    kernel.run("variables(A='mine')")
    gate.open()
    assert kernel.run("print(os.environ['A'], os.environ['B'])").stdout == "mine job\n"


def test_a_logger_of_a_package_that_keeps_its_path_as_an_object(twins):
    package = (
        "import logging, pathlib\n__path__[0] = pathlib.Path(__path__[0])\nlog = logging.getLogger('lazy')"
    )
    twins.write({"lazy/__init__.py": package})
    twins.run("import lazy")
    twins.submit("lazy.log.setLevel('INFO')")
    twins.agree_on("lazy.log.level")
