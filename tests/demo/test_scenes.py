from itertools import islice

import pytest

from dar.demo.scenes import COLOURS, FIGURES, INSTRUCTIONS, SIDE, Figure, Instruction, Pair, Scene, random_scenes


def test_the_prompt_names_the_shapes_that_are_drawn():
    red, green, blue, cyan = (Figure(colour, "circle") for colour in ("red", "green", "blue", "cyan"))
    scene = Scene((Pair(red, green), Pair(blue, cyan)), Instruction("right", "above", "left"))
    assert str(scene.instruction) == "the right shape of image 1 above the left shape of image 2"
    picture = scene.wanted.draw()
    assert picture.getpixel((SIDE // 2, SIDE // 4)) == COLOURS["green"]
    assert picture.getpixel((SIDE // 2, 3 * SIDE // 4)) == COLOURS["blue"]


def test_no_picture_of_a_held_out_scene_is_trained_on():
    def pictures(held_out):
        scenes = islice(random_scenes(0, held_out=held_out), 2000)
        return {(pair.first, pair.second) for scene in scenes for pair in (*scene.references, scene.wanted)}

    assert len(pictures(True)) > 50
    assert not pictures(True) & pictures(False)


@pytest.mark.parametrize("held_out", [True, False])
def test_scenes_ask_for_every_figure_with_every_prompt(held_out):
    scenes = list(islice(random_scenes(0, held_out=held_out), 1000))
    assert {scene.instruction for scene in scenes} == set(INSTRUCTIONS)
    assert {figure for scene in scenes for figure in scene.wanted[:2]} == set(FIGURES)


def test_the_seed_fixes_the_scenes():
    first, again, other = (list(islice(random_scenes(seed), 5)) for seed in (1, 1, 2))
    assert first == again != other
