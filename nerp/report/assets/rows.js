// Queries and aggregates on the rows of the payload.

const EVIDENCE_ORDER = Object.keys(payload.evidence);

/** Return the `rows` that match `filter`. A key that is null or absent in a row matches every value. */
function filterRows(rows, filter) {
  const isMatch = (row, key) => (row[key] ?? filter[key]) === filter[key];
  const keys = ["dataset", "tuner", "scope", "corrector", "evidence", "seed"].filter(
    (key) => filter[key] !== undefined,
  );
  return rows.filter((row) => keys.every((key) => isMatch(row, key)));
}

const findRow = (rows, filter) => filterRows(rows, filter)[0];
const uniqueBy = (items, key) => [...new Map(items.map((item) => [key(item), item])).values()];
const getIndices = (list) => [...list.keys()];
const getMax = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const getMin = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
