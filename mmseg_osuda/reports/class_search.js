'use strict';

// Compares base letters, so that ø equals o and ł equals l. Unicode normalization does not decompose those.
const BASE_LETTER_COLLATOR = new Intl.Collator('en', {sensitivity: 'base'});

/** Returns the runs of letters and digits in `text`, without accents. Upper case also maps ß to SS. */
function splitWords(text) {
  return text.normalize('NFKD').replace(/\p{M}/gu, '').toUpperCase().match(/[\p{L}\p{N}]+/gu) ?? [];
}

function isSameText(a, b) {
  return BASE_LETTER_COLLATOR.compare(a, b) === 0;
}

function containsText(text, part) {
  return text.split('').some((_, start) => isSameText(text.slice(start, start + part.length), part));
}

/** Returns how well `name` matches `query`, where 0 is best, or -1 if it lacks one of the query's words. */
function getMatchRank(name, query) {
  const nameWords = splitWords(name);
  const queryWords = splitWords(query);
  const joinedName = nameWords.join('');
  if (!queryWords.every(part => containsText(joinedName, part))) return -1;
  return [
    name === query,
    name.toLowerCase() === query.toLowerCase(),
    isSameText(joinedName, queryWords.join('')),
    queryWords.every(part => nameWords.some(word => isSameText(word, part))),
    queryWords.every(part => nameWords.some(word => isSameText(word.slice(0, part.length), part))),
    true,
  ].indexOf(true);
}

/** Returns the indices of the names that contain every word of `query`, best match first. */
function searchNames(names, query) {
  const ranks = names.map(name => getMatchRank(name, query.trim()));
  return [...names.keys()].filter(index => ranks[index] >= 0).sort((a, b) => ranks[a] - ranks[b]);
}
