# The checkpoints of each task. Their ids, their order and which are hard are the benchmark's and decide the score.
# The wording is this project's own. Row n of dimension X is checkpoint X_check_n; `hard` lists H1, H2, ... in order.

object_composition:
  title: Object
  file: object_composition
  focus: >-
    The picture has to bring the objects of several references into one scene. Watch for an object that is absent,
    fused with another, swapped for a look-alike, or hanging in the air.
  hard: [A_check_1, B_check_1]
  questions:
    A:
      - Can every object that the instruction names be found?
      - Does the layout match what was asked for?
      - Is the scene free of additions and omissions?
    B:
      - Is each object the very one in its reference?
      - Did colour, surface and form carry over?
      - Do the fine details hold up?
    C:
      - Do the objects stand believably in relation to each other?
      - Are their sizes believable?
      - Is the perspective sound?
    D:
      - Do the sources merge without clashing?
      - Do all objects share one look and one light?
      - Is the picture free of abrupt joins?
      - Is the backdrop the one asked for or referenced?
    G:
      - Does it read as one real scene?
      - Do light and shade agree throughout?

spatial_geometric_constraints:
  title: Spatial
  file: spatial_constraints
  focus: >-
    The picture has to put the referenced subjects exactly where the instruction says. Watch for swapped sides, a
    wrong order from front to back, and things that hover or pass through each other.
  hard: [A_check_1, C_check_1]
  questions:
    A:
      - Can every subject that the instruction names be found?
      - Is the layout roughly what was asked for?
      - Is the scene free of additions and omissions?
    B:
      - Is each object the very one in its reference?
      - Did each keep its looks when it was moved?
      - Is each still easy to identify?
    C:
      - Is every stated position obeyed?
      - Do things rest on and touch each other properly?
      - Could the arrangement exist physically?
      - Do the depth cues fit the layout?
    D:
      - Were all placement rules applied alike?
      - Are the rules met without one undoing another?
      - Do the relations make sense when taken together?
    G:
      - Does it read as one real scene?
      - Do the shadows fit the layout?
      - Is the picture well balanced?

local_element_transfer:
  title: Component
  file: part_transfer
  focus: >-
    The picture has to take named parts from one reference and put them on the subject of another. Watch for a part
    on the wrong subject, a part that changed its looks, and a receiver that became someone or something else.
  hard: [A_check_1, B_check_2, C_check_1]
  questions:
    A:
      - Is each part where the instruction puts it?
      - Is every receiving subject shown?
      - Is no part added or lost?
    B:
      - Do the parts look as they do in their source?
      - Is the receiver still itself?
      - Are the subjects free of warping?
    C:
      - Do the parts fit in size and angle?
      - Is the picture free of pasted edges?
      - Are light and depth believable?
    D:
      - Did nothing come along that was not asked for?
      - Do the parts go together without clashing?
      - Does the whole make sense?
    G:
      - Does it read as one real picture?
      - Do light and shade agree throughout?
      - Is it fit for use?

attribute_style_decoupling:
  title: Attribute
  file: style_disentangle
  focus: >-
    The picture has to take its subject from RA, its style from RB and its backdrop from RC, and nothing else from
    any of them. Watch for things from RB in the scene, and for a subject that the style has swallowed.
  hard: [A_check_1, B_check_1, C_check_1, D_check_1]
  questions:
    A:
      - Does the subject have the style of RB?
      - Is the subject placed as asked?
      - Is the subject taken from RA?
    B:
      - Is the subject the very one in RA?
      - Did its form and traits carry over?
      - Is it free of warping?
    C:
      - Is the backdrop of RC kept?
      - Does the subject sit well in that backdrop?
      - Are sizes and perspective sound?
    D:
      - Does RB lend its look only, and none of its content?
      - Do the three sources stay out of each other's roles?
      - Does the mix hold together?
    G:
      - Is the picture harmonious?
      - Do light and colour agree throughout?
      - Is it fit for use?

foreground_background_composition:
  title: FG/BG
  file: fg_bg_replace
  focus: >-
    The picture has to lift the subject out of the first reference and set it in the scene of the second. Watch for
    remains of the old backdrop, a fringe around the subject, and light that comes from two directions.
  hard: [B_check_1, D_check_1]
  questions:
    A:
      - Was the right subject lifted and placed?
      - Is the backdrop wholly swapped?
      - Is the scene free of additions and omissions?
    B:
      - Is the subject still itself?
      - Are its clothes and traits undamaged?
      - Did colour, surface and form carry over?
    C:
      - Does the subject's size suit the scene?
      - Is it lit like the new scene?
      - Do depth and viewpoint agree?
    D:
      - Is the backdrop that of the second reference?
      - Is the picture free of a pasted look?
      - Do time of day, weather and setting agree?
    G:
      - Does it read as one real picture?
      - Are the colours matched and the edges tidy?
      - Is it fit for use?

story_infer:
  title: Story
  file: causal_story
  focus: >-
    The references are frames of a story, and the picture has to be the frame that comes next. Watch for a copy of
    the last frame, an effect without its cause, and things that appear or vanish for no reason.
  hard: [A_check_1, B_check_1, E_check_1]
  questions:
    A:
      - Is this a new step and not a repeat?
      - Are the key parts of the story shown?
      - Are cast and viewpoint unchanged?
    B:
      - Are the main characters the same ones?
      - Are the key props the same ones?
      - Is the frame free of unrelated newcomers?
    C:
      - Is the place the same?
      - Do the poses follow from the last frame?
      - Could the scene exist physically?
    D:
      - Does it fit every earlier frame?
      - Is it drawn in the same visual style?
      - Does every earlier fact still stand?
    E:
      - Is it a likely result of what came before?
      - Does it come in turn, with no step left out or undone?
      - Are physics and behaviour realistic?
    G:
      - Do the frames read as one story?
      - Is the mood kept?
      - Would a reader follow it at once?
