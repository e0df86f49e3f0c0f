// Class search.

/** Normalize the case, underscores and whitespace of `name`. */
const normalizeName = (name) =>
  name
    .normalize("NFC")
    .toLowerCase()
    .replace(/[\s_]+/g, " ")
    .trim();

/** Return the indices of the `names` that contain `query`: an exact match first, then by length. */
function searchClasses(names, query) {
  const normalizedQuery = normalizeName(query);
  const getRank = (i) => (names[i] === query ? -1 : normalizeName(names[i]).length);
  return getIndices(names)
    .filter((i) => normalizeName(names[i]).includes(normalizedQuery))
    .sort((i, j) => getRank(i) - getRank(j));
}

/** Return the reason why `query` matches no class of the view, or null if it matches one. */
function getSearchError({dataset, tuner, scope}, query) {
  const allNames = filterRows(payload.scopes, {dataset, tuner}).flatMap((row) => row.class_name);
  const scopeNames = findRow(payload.scopes, {dataset, tuner, scope}).class_name;
  const best = allNames[searchClasses(allNames, query)[0]];
  if (best === undefined) return `No class of ${dataset} matches “${query.trim()}”.`;
  const isInView =
    normalizeName(best) === normalizeName(query)
      ? scopeNames.includes(best)
      : searchClasses(scopeNames, query).length > 0;
  return isInView ? null : `“${best}” is not a ${scope} class. To see it, set Classes to “${SCOPE_LABELS.all}”.`;
}
