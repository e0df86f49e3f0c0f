// Class bias: asymmetric confusions, the correlation of priors with over-prediction, and per-class recall.

const MAX_RECALL_ROWS = 200;
const VERDICTS = {
  positive: ["The correlation is positive", "so classes with a higher prior are predicted more often"],
  negative: ["The correlation is negative", "so classes with a higher prior are predicted less often"],
  not_significant: ["The correlation is not significant", "so it could be due to chance"],
};
const RECALL_ORDERS = [
  {name: "largest decrease", key: (row) => row.after - row.before},
  {name: "largest increase", key: (row) => row.before - row.after},
  {name: "lowest recall", key: (row) => row.after},
];

const computeOverPrediction = ({images, predicted}) =>
  images.map((trueCount, i) => (trueCount ? 100 * (predicted[i] / trueCount - 1) : null));

function showPairs(view) {
  const pairs = findRow(payload.pairs, view);
  if (!pairs) {
    setChildren(
      $("#pairs .description"),
      "No pair of these classes is confused more in one direction than in the other.",
    );
    return drawChart("pairs", []);
  }
  const {class_a: a, class_b: b} = pairs;
  setChildren(
    $("#pairs .description"),
    "The pairs A → B where A is predicted as B far more often than B as A, before and after ",
    createBold(formatMethod(view)),
    ".",
  );
  const createBars = (stage, name, color) =>
    [
      [1, "a_as_b", a, b],
      [-1, "b_as_a", b, a],
    ].map(([sign, column, trueNames, predictedNames]) => ({
      type: "bar",
      orientation: "h",
      name,
      legendgroup: stage,
      offsetgroup: stage,
      showlegend: sign > 0,
      marker: {color},
      y: getIndices(a),
      x: pairs[`${column}_${stage}`].map((images) => sign * images),
      hovertext: pairs[`${column}_${stage}`].map(
        (images, i) =>
          `${escapeLabel(trueNames[i])} predicted as ${escapeLabel(predictedNames[i])}` +
          `<br>${name}: ${formatCount(images)}`,
      ),
    }));
  const [left, right] = ["b_as_a", "a_as_b"].map((column) =>
    getMax([...pairs[`${column}_before`], ...pairs[`${column}_after`]]),
  );
  const step = [1, 2, 5]
    .map((unit) => unit * 10 ** Math.floor(Math.log10((left + right) / 2.5)))
    .find((size) => (left + right) / size <= 7);
  const tickvals = Array.from({length: 21}, (_, i) => (i - 10) * step);
  const separator = a.some((name, i) => name.length + b[i].length > 26) ? "<br>" : " ";
  const ticktext = a.map((name, i) => `${escapeLabel(name, 34)}${separator}→ ${escapeLabel(b[i], 34)}`);
  const lineCount = getMax(ticktext.map((text) => text.split("<br>").length));
  drawChart(
    "pairs",
    [...createBars("before", "before", GREY), ...createBars("after", "after", getCorrectorColour(view.corrector))],
    {
      height: 90 + Math.max(26, 5 + 14 * lineCount) * a.length,
      barmode: "group",
      bargap: 0.3,
      showlegend: true,
      legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom"},
      xaxis: createAxis("images per seed:  ◂ B predicted as A  |  A predicted as B ▸", {
        tickvals,
        ticktext: tickvals.map((tick) => formatCount(Math.abs(tick))),
        range: [-Math.max(1.05 * left, right / 8), 1.05 * right],
        zerolinecolor: TEXT_COLOUR,
      }),
      yaxis: createAxis("", {
        tickvals: getIndices(a),
        ticktext,
        range: [a.length - 0.5, -0.5],
        showgrid: false,
        zeroline: false,
        fixedrange: true,
        ticklabelstandoff: 6,
        tickfont: {size: 11},
      }),
    },
  );
}

/** Return the prior type that `calibration` used, such as "text + residual image". */
function getPriorType(calibration) {
  const formatTerm = (name) =>
    (calibration?.[`${name}_form`] ?? payload.default_prior_type) === "residual" ? `residual ${name}` : name;
  return `${formatTerm("text")} + ${formatTerm("image")}`;
}

function showPriorCorrelation(view, priorType) {
  const scope = findRow(payload.scopes, view);
  const names = scope.class_name;
  const regression = scope.regressions.find((candidate) => candidate.prior_type === priorType) ?? scope.regressions[0];
  const formatOption = ({prior_type, r}) => (r === undefined ? prior_type : `${prior_type} (r = ${formatSigned(r)})`);
  populateSelect($("#prior-correlation select"), scope.regressions, regression, formatOption, (selected) =>
    showPriorCorrelation(view, selected.prior_type),
  );
  const classCount = scope.images.filter(Boolean).length;
  const [verdict, interpretation] = VERDICTS[regression.verdict] ?? [];
  setChildren(
    $("#prior-correlation .description"),
    "NeRP assumes that a high prior marks the classes that the model over-predicts. ",
    verdict
      ? [
          createBold(verdict),
          `: r = ${formatSigned(regression.r)} over ${formatCount(classCount)} classes, ${interpretation}.`,
        ]
      : "The correlation cannot be computed: it needs three classes, and variance in both quantities.",
  );

  const x = names.map((_, i) => regression.terms.reduce((sum, term) => sum + scope[term][i], 0));
  const y = computeOverPrediction(scope);
  const priorRange = [getMin(x), getMax(x)];
  const line = {
    mode: "lines",
    x: priorRange,
    y: priorRange.map((prior) => regression.slope * prior + regression.intercept),
    line: {color: CORRECTOR_COLOURS.none, width: 1.5, dash: "dash"},
    hoverinfo: "skip",
  };
  drawChart(
    "prior-correlation",
    [
      line,
      {
        mode: "markers",
        x,
        y,
        marker: createMarkerStyle(names, CORRECTOR_COLOURS.nerp),
        hovertext: names.map(
          (name, i) =>
            `<b>${escapeLabel(name)}</b><br>prior ${formatDecimal(x[i])}<br>predicted ${formatSigned(y[i], 0)}%`,
        ),
      },
    ],
    {
      height: Math.max(340, $("#pairs .chart").offsetHeight - 50), // aligned with the adjacent chart
      annotations: annotateExtremes(names, x, y, y),
      xaxis: createAxis("prior, in logits", {zeroline: false}),
      yaxis: createAxis("over-predicted by", {ticksuffix: "%"}),
    },
  );
}

const createMarkerStyle = (names, color) =>
  names.length > 150 ? {color, size: 5, opacity: 0.5} : {color, size: 8, opacity: 0.75};

/** Return annotations for the points with the highest and lowest `weights`, skipping any that would overlap. */
function annotateExtremes(names, x, y, weights) {
  const [width, height] = [x, y].map((values) => getMax(values) - getMin(values) || 1);
  const order = getIndices(names)
    .filter((i) => weights[i])
    .sort((i, j) => weights[j] - weights[i]);
  const annotated = [];
  for (const i of [...order.slice(0, 4), ...order.slice(-4).reverse()]) {
    if (annotated.every((j) => Math.abs(x[i] - x[j]) > width / 2.5 || Math.abs(y[i] - y[j]) > height / 14))
      annotated.push(i);
  }
  const middle = getMin(x) + width / 2;
  return annotated.map((i) => ({
    text: escapeLabel(names[i], 24),
    x: x[i],
    y: y[i],
    showarrow: false,
    font: {size: 11},
    bgcolor: "rgba(255, 255, 255, 0.7)",
    borderpad: 0,
    xanchor: x[i] > middle ? "right" : "left",
    xshift: x[i] > middle ? -5 : 5,
  }));
}

function showRecall(view) {
  const scope = findRow(payload.scopes, view);
  const {recall} = findRow(payload.recalls, view);
  const rows = scope.class_name
    .map((name, i) => ({name, images: scope.images[i], before: scope.recall[i], after: recall[i]}))
    .filter((row) => row.images);
  const [names, x, y] = ["name", "before", "after"].map((key) => rows.map((row) => row[key]));
  const change = rows.map((row) => row.after - row.before);
  const [increaseCount, decreaseCount] = [1, -1].map(
    (sign) => change.filter((value) => Math.sign(value) === sign).length,
  );
  setChildren(
    $("#recall .description"),
    "With ",
    createBold(formatMethod(view)),
    `, recall rises for ${formatPlural(increaseCount, "class", "classes")} `,
    `and falls for ${formatCount(decreaseCount)}, of ${formatCount(rows.length)}.`,
  );

  const percentAxis = {range: [-4, 104], ticksuffix: "%", zeroline: false};
  drawChart(
    "recall",
    [
      {mode: "lines", x: [0, 100], y: [0, 100], line: {color: GREY, width: 1}, hoverinfo: "skip"},
      {
        mode: "markers",
        x,
        y,
        marker: createMarkerStyle(
          names,
          change.map((value) => (value > 0 ? POSITIVE_COLOUR : value < 0 ? NEGATIVE_COLOUR : GREY)),
        ),
        hovertext: rows.map(
          (row) =>
            `<b>${escapeLabel(row.name)}</b><br>${formatDecimal(row.before, 1)} → ${formatDecimal(row.after, 1)}`,
        ),
      },
    ],
    {
      height: 400,
      xaxis: createAxis("before", percentAxis),
      yaxis: createAxis("after", percentAxis),
      annotations: annotateExtremes(names, x, y, change),
    },
  );

  const input = $("#recall input");
  const select = $("#recall select");
  const updateTable = () => showRecallTable(view, rows, input.value, RECALL_ORDERS[select.selectedIndex]);
  populateSelect(
    select,
    RECALL_ORDERS,
    RECALL_ORDERS[Math.max(0, select.selectedIndex)],
    (order) => order.name,
    updateTable,
  );
  input.oninput = updateTable;
  updateTable();
}

function showRecallTable(view, rows, query, {key}) {
  const matches = rows.filter((row) => normalizeName(row.name).includes(normalizeName(query)));
  setChildren($("#recall .error-message"), normalizeName(query) && getSearchError(view, query));
  const displayed = matches
    .sort((a, b) => key(a) - key(b) || a.after - b.after)
    .slice(0, MAX_RECALL_ROWS)
    .map((row) =>
      createElement(
        "tr",
        {},
        createCell(row.name),
        createNumberCell(formatCount(row.images)),
        createNumberCell(formatDecimal(row.before, 1)),
        createNumberCell(formatDecimal(row.after, 1)),
        createNumberCell(
          createElement(
            "span",
            {className: getSignClass(row.after - row.before)},
            formatSigned(row.after - row.before, 1),
          ),
        ),
      ),
    );
  setChildren($("#recall .scroll"), createTable(["Class", "Images", "Before", "After", "Change"], 1, displayed));
  setChildren(
    $("#recall .caption"),
    matches.length > displayed.length &&
      `${displayed.length} of ${formatCount(matches.length)} classes; search to see the remainder.`,
  );
}
