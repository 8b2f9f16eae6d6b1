// Why a learner waits. The store says that to programmers, by the names of their options.

const WORDS = [
  [/its limiter's min_steps is (\d+)/, "its limiter lets sampling begin at $1"],
  [/min_steps is (\d+)/, "the learner waits for $1"],
  [/its max_steps of (\d+)/, "its budget of $1 steps"],
  [/for mode 'within'/, "to hold a whole sequence"],
  [/\(tolerance (\d+)\)/, "where $1 are allowed"],
  [/\btags=\(('[^']*'),\)/, "the tag $1"],
  [/\btags=\((.*)\)/, "the tags $1"],
  [/\bmin_score=/, "a score of at least "],
  [/\bmax_score=/, "a score of at most "],
  [/\bsplit='train', valid_fraction=[\d.e-]+/, "a place in the training split"],
  [/\bsplit='valid', valid_fraction=[\d.e-]+/, "a place in the validation split"],
  [/\bended=True/, "an end"],
];

export const reasonInWords = (reason) =>
  WORDS.reduce((text, [name, words]) => text.replace(name, words), reason);
