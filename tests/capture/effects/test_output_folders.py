"""A mount need not exist only if the code does nothing with it but write there."""

import ast

import pytest

from jupyter_dtrain.capture.effects.aliases import Aliases, CodeScope, scopes_in
from jupyter_dtrain.capture.effects.written_paths import output_folders


@pytest.mark.parametrize(
    ("code", "is_output"),
    [
        ("open(f'out/part-{rank}', 'w').write('done')", True),
        ("(Path(FOLDER) / 'a.txt').write_text('done'); print(FOLDER)", True),
        ("def save(to): torch.save(model, os.path.join(to, 'model.pt'))\nsave('./out')", True),
        ("TrainingArguments(output_dir='out')", True),
        ("if os.path.exists('out/m.pt'): torch.load('out/m.pt')\ntorch.save(model, 'out/m.pt')", True),
        ("pass", False),
        ("open('outside/a.txt', 'w')", False),
        ("pd.read_csv('out/train.csv')", False),
        ("np.save('out/cache.npy', [np.load(each) for each in glob('out/*.npy')])", False),
        ("os.makedirs('out', exist_ok=True); Shards(root=FOLDER)", False),
        ("frame.to_csv('out/all.csv'); list(Path('out').iterdir())", False),
    ],
)
def test_only_a_folder_that_is_written_and_not_read_is_for_output(project, code, is_output):
    tree, namespace = ast.parse(code), {"FOLDER": "out"}
    aliases = Aliases([CodeScope(tree, namespace), *scopes_in(tree, namespace)], {}, ())
    assert output_folders(aliases, ["out"]) == ({"out"} if is_output else set())
