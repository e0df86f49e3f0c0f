// NeRP's selected thresholds per evidence and seed, and the surface of wins and losses that was searched.

const getCalibrations = ({dataset, tuner, scope}) => filterRows(payload.calibrations, {dataset, tuner, scope});
const formatCalibration = ({evidence, seed}) => `${formatEvidence(evidence)}, seed ${seed}`;

/** Return the first calibration that did not decline, preferring those for the evidence of `view`. */
function getDefaultCalibration(view) {
  const calibrations = getCalibrations(view);
  const forEvidence = view.corrector === "nerp" ? filterRows(calibrations, {evidence: view.evidence}) : [];
  const candidates = forEvidence.length ? forEvidence : calibrations;
  return candidates.find((row) => !row.declined) ?? candidates[0];
}

/** Describe the effect of the prior gate and the optional gates in the calibration `row`. */
function describeGates(row) {
  if (!row.edges || row.edges_blocked === null) return [];
  const gates = [
    row.min_entropy !== null && `entropy ≥ ${row.min_entropy}`,
    row.max_confidence !== null && `confidence < ${row.max_confidence}`,
  ].filter(Boolean);
  return [
    row.edges_blocked
      ? ` The prior gate blocks ${formatPlural(row.edges_blocked, "edge")}.`
      : createBold(" The prior gate blocks no edge."),
    row.edges_against_prior > 0 && ` Kept against the prior: ${formatCount(row.edges_against_prior)}.`,
    gates.length > 0 && ` Gates (${row.rule}): ${gates.join(", ")}.`,
  ];
}

function showCalibration(view, selected) {
  const rows = getCalibrations(view).map((row) => {
    const counts = row.evidence === "fixed" ? [null, null] : [row.wins, row.losses];
    const numbers = [
      ...[row.tau, row.delta, row.intercept].map((value) => formatDecimal(value)),
      formatCount(row.edges),
      ...counts.map((value) => formatEstimatedCount(value, row.expected)),
    ];
    const outcome = row.declined ? createBold("Declined. ") : `Prior: ${getPriorType(row)}. `;
    return createSelectableRow(
      row === selected,
      () => showCalibration(view, row),
      createElement("td", {style: "white-space: nowrap"}, row.evidence),
      createCell(String(row.seed)),
      createCell(outcome, row.reason ?? (row.declined && "Nothing is flipped."), describeGates(row)),
      numbers.map((text) => createNumberCell(text)),
    );
  });
  const headers = ["Evidence", "Seed", "Outcome", "τ", "δ", "β", "Kept edges", "Wins", "Losses"];
  setChildren($("#calibration .scroll"), createTable(headers, 3, rows));

  const filter = selected && {...selected, scope: view.scope};
  showSurface(selected, filter && findRow(payload.surfaces, filter));
  const keptEdges = filter && findRow(payload.kept_edges, filter);
  showKeptEdges(selected, keptEdges);
  showGraph(view, selected, keptEdges);
  showPriorCorrelation(view, getPriorType(selected));
}

function showKeptEdges(calibration, keptEdges) {
  $("#kept-edges").hidden = !keptEdges;
  if (!keptEdges) return;
  const {from_class: from, to_class: to, delta, wins, losses, source} = keptEdges;
  setChildren(
    $("#kept-edges .description"),
    [
      `The ${formatPlural(from.length, "edge")} along which a label can flip with `,
      createBold(formatCalibration(calibration)),
      ".",
    ],
    calibration.expected && " Wins and losses are expected counts.",
  );
  const getNetWins = (i) => wins[i] - losses[i];
  const rows = getIndices(from)
    .sort((i, j) => getNetWins(j) - getNetWins(i))
    .map((i) =>
      createElement(
        "tr",
        {},
        createCell(from[i]),
        createCell(to[i], source[i] === "evidence" && createElement("small", {}, "not in the graph")),
        createNumberCell(formatDecimal(delta[i])),
        [wins[i], losses[i]].map((value) => createNumberCell(formatEstimatedCount(value, calibration.expected))),
      ),
    );
  setChildren($("#kept-edges .scroll"), createTable(["From", "To", "δ", "Wins", "Losses"], 2, rows));
}

function showSurface(calibration, surface) {
  const emptyMessage =
    calibration?.evidence === "fixed"
      ? "The thresholds were fixed, so no surface was searched."
      : "No surface was recorded for this calibration.";
  setChildren($("#calibration .caption"), !surface && emptyMessage);
  $("#surface").hidden = !surface;
  if (!surface) return;
  const selectionText = calibration.declined
    ? "Calibration declined, so no point is selected."
    : "The star is the selected τ and largest δ. It applies only to the kept edges, so it may gain where this loses.";
  const calibrationLabel = createBold(formatCalibration(calibration));
  const {expected} = calibration;
  const metric = expected ? "Expected wins minus expected losses" : "Wins minus losses";
  setChildren(
    $("#surface .description"),
    `${metric} if every edge had the same τ and δ, with `,
    calibrationLabel,
    ". ",
    selectionText,
  );

  const {tau, delta, wins, losses} = surface;
  // The worst thresholds lose far more than the best ones gain, so the colour scale is logarithmic.
  const z = wins.map((winCount, i) => Math.asinh(winCount - losses[i]));
  const limit = getMax([Math.asinh(10), ...z.map(Math.abs)]);
  const ticks = [0, ...[1, 2, 3, 4, 5].flatMap((power) => [10 ** power, -(10 ** power)])];
  const formatPoint = (tau, delta) => `τ ${formatDecimal(tau)}, δ ${formatDecimal(delta)}`;
  const grid = {
    type: "heatmap",
    x: tau,
    y: delta,
    z,
    zmin: -limit,
    zmax: limit,
    xgap: 1,
    ygap: 1,
    hoverongaps: false,
    colorscale: createDivergingScale(NEGATIVE_COLOUR, POSITIVE_COLOUR),
    colorbar: {
      thickness: 10,
      outlinewidth: 0,
      tickvals: ticks.map(Math.asinh),
      ticktext: ticks.map((tick) => formatSigned(tick, 0)),
    },
    hovertext: z.map(
      (_, i) => `${formatPoint(tau[i], delta[i])}<br>${formatWinsAndLosses(wins[i], losses[i], expected)}`,
    ),
  };
  // A τ far below the grid would compress the axis, so the star is clamped to the edge and labelled with its value.
  const leftEdge = getMin(tau) - 1.5;
  const star = {
    mode: calibration.tau < leftEdge ? "markers+text" : "markers",
    text: `◂ τ ${formatDecimal(calibration.tau, 1)}`,
    textposition: "top center",
    x: calibration.declined ? [] : [Math.max(calibration.tau, leftEdge)],
    y: [calibration.delta],
    hovertext: [
      formatPoint(calibration.tau, calibration.delta),
      formatWinsAndLosses(calibration.wins, calibration.losses, expected),
    ].join("<br>"),
    marker: {symbol: "star", size: 18, color: "#ffd43b", line: {color: TEXT_COLOUR, width: 1.2}},
  };
  const axisOptions = {showgrid: false, zeroline: false};
  drawChart("surface", [grid, star], {
    height: 490,
    xaxis: createAxis("τ, for the prior gap", axisOptions),
    yaxis: createAxis("δ, for the margin", axisOptions),
  });
}
