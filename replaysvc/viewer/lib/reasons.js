// Why a learner waits. The store says that to programmers, by the names of their options.

import { moment } from "./format.js";

const WORDS = [
  [/its limiter's min_steps is (\d+)/, "its limiter lets sampling begin at $1"],
  [/min_steps is (\d+)/, "the learner waits for $1"],
  [/its max_steps of (\d+)/, "its budget of $1 steps"],
  [/for mode 'within'/, "to hold a whole sequence"],
  [/\(tolerance (\d+)\)/, "where $1 are allowed"],
  [/\btags=\(('[^']*'),\)/, "the tag $1"],
  [/\btags=\((.*?)\)(?=, \w+=|$| )/, "the tags $1"],
  [/\bepisodes=\((.*?),?\)/, "an id among $1"],
  [/\bwhere=\((.*?),?\)/, "$1 true"],
  [/\bbalance=/, "a value for the tag "],
  [/\bmin_score=/, "a score of at least "],
  [/\bmax_score=/, "a score of at most "],
  [/\bmin_length=(\d+)/, "at least $1 rows"],
  [/\bmax_length=(\d+)/, "at most $1 rows"],
  [/\bsince=([\d.]+)/, (_, time) => `a start from ${moment(time)} on`],
  [/\buntil=([\d.]+)/, (_, time) => `a start by ${moment(time)}`],
  [/\bsplit='train'(, valid_fraction=[\d.e-]+)?/, "a place in the training split"],
  [/\bsplit='valid'(, valid_fraction=[\d.e-]+)?/, "a place in the validation split"],
  [/\brunning=False/, "an end"],
  [/\brunning=True/, "no end yet"],
];

export const reasonInWords = (reason) =>
  WORDS.reduce((text, [name, words]) => text.replace(name, words), reason);
