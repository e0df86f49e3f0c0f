// Accuracy by corrector and evidence: across datasets, and for one dataset with each seed.

const METRICS = [
  {column: "base", scope: "base", title: "Base"},
  {column: "novel", scope: "novel", title: "Novel"},
  {column: "hm", scope: "hm", title: "HM"},
  {column: "accuracy", scope: "all", title: "All classes"},
];

const compareEvidence = (a, b) => EVIDENCE_ORDER.indexOf(a.evidence) - EVIDENCE_ORDER.indexOf(b.evidence);
const findGain = (result, scope) => findRow(payload.gains, {...result, scope});
const hasInterval = (gain) => (gain?.gain_low ?? null) !== null;
const isSignificant = (gain) => hasInterval(gain) && (gain.gain_low > 0 || gain.gain_high < 0);

const getMetrics = (result) => METRICS.filter(({column}) => result[column] !== null);

function showOverview(view, onSelect, metric = METRICS.find(({scope}) => scope === view.scope)) {
  const datasets = uniqueBy(payload.results, formatDataset).map(({dataset, tuner}) => ({dataset, tuner}));
  $("#overview").hidden = datasets.length < 2;
  populateSelect(
    $("#overview select"),
    getMetrics(payload.results[0]),
    metric,
    ({title}) => title,
    (selected) => showOverview(view, onSelect, selected),
  );
  const {column, scope} = metric;
  const methods = uniqueBy(
    payload.results.filter((row) => row.corrector !== "none"),
    formatMethod,
  ).sort(compareEvidence);
  const maxGain = getMax([1, ...filterRows(payload.gains, {scope}).map((row) => Math.abs(row.gain))]);

  const rows = datasets.map((filter) => {
    const baseline = findRow(payload.results, {...filter, corrector: "none"})?.[column];
    const cells = methods.map(({corrector, evidence}) => {
      const result = findRow(payload.results, {...filter, corrector, evidence});
      if (!result) return createNumberCell("–");
      const gain = result[column] - baseline;
      const cell = createNumberCell(formatSigned(gain));
      cell.classList.toggle("significant", isSignificant(findGain(result, scope)));
      const opacityPercent = (38 * Math.abs(gain)) / maxGain;
      const colour = gain > 0 ? POSITIVE_COLOUR : NEGATIVE_COLOUR;
      cell.style.background = `color-mix(in srgb, ${colour} ${opacityPercent}%, transparent)`;
      return cell;
    });
    const rowCells = [createCell(filter.dataset), createNumberCell(formatDecimal(baseline)), ...cells];
    if (!findRow(payload.scopes, filter)) return createElement("tr", {className: "mean"}, rowCells);
    return createSelectableRow(formatDataset(filter) === formatDataset(view), () => onSelect(filter), rowCells);
  });
  const createHeader = ({corrector, evidence}) =>
    createElement(
      "span",
      {title: payload.evidence[evidence]},
      corrector,
      createElement("small", {}, formatEvidence(evidence)),
    );
  setChildren($("#overview .scroll"), createTable(["Dataset", "uncorrected", ...methods.map(createHeader)], 1, rows));
}

function showAccuracy(view, onSelect) {
  const filter = {dataset: view.dataset, tuner: view.tuner};
  const results = filterRows(payload.results, filter);
  const seeds = filterRows(payload.seeds, filter);
  const metrics = getMetrics(results[0]);
  const hasSkippedImages = results.some((result) => result.skipped);

  const rows = results.map((result, i) => {
    const {corrector, evidence} = result;
    const hasSameEvidence = evidence === results[i - 1]?.evidence;
    const swatch = createElement("span", {className: "swatch", style: `background: ${getCorrectorColour(corrector)}`});
    const row = createSelectableRow(
      formatMethod(result) === formatMethod(view),
      () => onSelect({corrector, evidence}),
      createCell(
        hasSameEvidence ? null : [createBold(evidence), createElement("small", {}, payload.evidence[evidence])],
      ),
      createCell(swatch, corrector === "none" ? "uncorrected" : corrector),
      metrics.map((metric) => createAccuracyCell(result, metric)),
      hasSkippedImages && createNumberCell(formatCount(result.skipped)),
    );
    row.classList.toggle("same-evidence", hasSameEvidence);
    return row;
  });
  const createHeader = ({title, scope}) => {
    const images = findRow(payload.scopes, {...filter, scope})?.images.reduce((sum, imageCount) => sum + imageCount);
    return createElement(
      "span",
      {},
      title,
      images !== undefined && createElement("small", {}, formatPlural(images, "test image")),
    );
  };
  const headers = [
    "Evidence",
    "Corrector",
    ...metrics.map(createHeader),
    ...(hasSkippedImages ? ["Skipped images"] : []),
  ];
  const outlierWarnings = uniqueBy(
    seeds.filter((row) => row.outlying),
    (row) => row.seed,
  ).map(({seed}) => {
    const methods = filterRows(seeds, {seed})
      .filter((row) => row.outlying)
      .map(formatMethod);
    return createElement("span", {className: "negative"}, ` Seed ${seed} is an outlier (${methods.join(", ")}).`);
  });
  const hasIntervals = filterRows(payload.gains, filter).some(hasInterval);
  setChildren($("#accuracy h2"), formatDataset(view));
  setChildren(
    $("#accuracy .description"),
    `Accuracy in percent, as the mean of ${formatPlural(results[0].seeds, "seed")}, `,
    hasIntervals
      ? "with each gain in points ± its 95% interval."
      : "with each gain in points. This run recorded no intervals.",
    outlierWarnings,
  );
  setChildren($("#accuracy .scroll"), createTable(headers, 2, rows));
  plotAccuracy(results, seeds, metrics);
}

function createAccuracyCell(result, {column, scope}) {
  const gain = findGain(result, scope);
  const className = `gain ${getSignClass(gain?.gain)} ${isSignificant(gain) ? "significant" : ""}`;
  return createNumberCell(
    createElement("span", {className: "metric-value"}, formatDecimal(result[column])),
    createElement("span", {className}, gain && formatSigned(gain.gain)),
    scope !== "hm" &&
      createElement(
        "span",
        {className: "interval"},
        hasInterval(gain) && gain.flips > 0 && `±${formatDecimal(gain.gain_high - gain.gain)}`,
      ),
  );
}

/** Plot one panel per entry of `metrics`, with one row per entry of `results`. */
function plotAccuracy(results, seeds, metrics) {
  const layout = {
    height: 56 + 26 * results.length,
    shapes: [],
    annotations: [],
    yaxis: createAxis("", {
      tickvals: getIndices(results),
      ticktext: results.map(formatMethod),
      range: [results.length - 0.5, -0.5],
      zeroline: false,
      fixedrange: true,
      ticklabelstandoff: 8,
    }),
  };
  const traces = metrics.flatMap(({column, scope, title}, panel) => {
    const axisSuffix = panel ? panel + 1 : "";
    const xaxis = `x${axisSuffix}`;
    const baseline = results[0][column];
    const domain = [panel / metrics.length + 0.012, (panel + 1) / metrics.length - 0.012];
    layout[`xaxis${axisSuffix}`] = createAxis("", {
      domain,
      zeroline: false,
      nticks: 6,
      showline: true,
      linecolor: GREY,
    });
    layout.annotations.push({
      text: `<b>${title}</b>`,
      xref: `${xaxis} domain`,
      x: 0.5,
      yref: "paper",
      y: 1,
      yanchor: "bottom",
      showarrow: false,
    });
    layout.shapes.push({
      type: "line",
      xref: xaxis,
      x0: baseline,
      x1: baseline,
      yref: "paper",
      y0: 0,
      y1: 1,
      line: {color: CORRECTOR_COLOURS.none, width: 1, dash: "dot"},
    });

    return results.flatMap((result, row) => {
      const color = getCorrectorColour(result.corrector);
      const gain = findGain(result, scope);
      const seedRows = filterRows(seeds, {corrector: result.corrector, evidence: result.evidence});
      const interval = hasInterval(gain)
        ? `<br>gain ${formatSigned(gain.gain)}, from ${formatSigned(gain.gain_low)} to ${formatSigned(gain.gain_high)}`
        : "";
      return [
        {
          xaxis,
          mode: "markers",
          x: seedRows.map((seed) => seed[column]),
          y: seedRows.map(() => row),
          hovertext: seedRows.map(
            (seed) => `seed ${seed.seed}: ${formatDecimal(seed[column])}${seed.outlying ? "<br>outlier" : ""}`,
          ),
          marker: {
            symbol: seedRows.map((seed) => (seed.outlying ? "circle-x-open" : "circle-open")),
            size: 8,
            color,
            opacity: 0.7,
          },
        },
        {
          xaxis,
          mode: "markers",
          x: [result[column]],
          y: [row],
          hovertext: `mean ${formatDecimal(result[column])}${interval}`,
          marker: {symbol: "diamond", size: 9, color},
          error_x: {visible: hasInterval(gain), array: [gain?.gain_high - gain?.gain], color, thickness: 2, width: 0},
        },
      ];
    });
  });
  drawChart("accuracy", traces, layout);
}
