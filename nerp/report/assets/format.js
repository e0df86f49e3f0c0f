// Formatting of numbers and names.

const formatDecimal = (value, digits = 2) =>
  (value ?? null) === null
    ? "–"
    : value
        .toFixed(digits)
        .replace(/^-(?=[0.]*$)/, "")
        .replace("-", "−");
const formatSigned = (value, digits = 2) => formatDecimal(value, digits).replace(/^(?=\d)(?![0.]*$)/, "+");
const formatCount = (value) =>
  (value ?? null) === null ? "–" : value.toLocaleString("en", {maximumFractionDigits: 1});
const formatPlural = (count, singular, plural = `${singular}s`) =>
  `${formatCount(count)} ${count === 1 ? singular : plural}`;
const formatWinsAndLosses = (wins, losses, expected) =>
  wins === null
    ? ""
    : `${expected ? "expected: " : ""}${formatPlural(wins, "win")}, ${formatPlural(losses, "loss", "losses")}`;
const formatEstimatedCount = (value, expected) => `${expected && value !== null ? "≈ " : ""}${formatCount(value)}`;
const getSignClass = (value) => (value > 0 ? "positive" : value < 0 ? "negative" : "");

const formatEvidence = (evidence) =>
  ({none: "no evidence", fixed: "fixed thresholds"})[evidence] ?? `${evidence} evidence`;
const formatMethod = ({corrector, evidence}) =>
  corrector === "none" ? "uncorrected" : `${corrector} · ${formatEvidence(evidence)}`;
