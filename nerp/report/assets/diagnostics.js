// The paper's diagnostics: mean logits per class, prototype shifts from tuning, and the features of a confused pair.

const MAP_COLOURS = [CORRECTOR_COLOURS.nerp, CORRECTOR_COLOURS.blend, GREY];

const dropNulls = (values) => values.filter((value) => value !== null);
const getMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const formatPercent = (fraction) => `${formatDecimal(100 * fraction, 1)}%`;
const TOP_LEGEND = {showlegend: true, legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom"}};

function showDiagnostics(view) {
  const classes = findRow(payload.diagnostics, view);
  $("#diagnostics").hidden = !classes;
  if (classes) showLogits(view, classes);
  const allClasses = findRow(payload.diagnostics, {...view, scope: "all"});
  $("#span").hidden = !allClasses || !dropNulls(allClasses.shift_in_base_span).length;
  if (!$("#span").hidden) showSpan(allClasses);
  showMap(view, 1);
}

function showLogits(view, classes) {
  const {variance, zero_shot_variance: zeroShot} = findRow(payload.logit_variances, view);
  setChildren(
    $("#logits .description"),
    "Each class’s logit, averaged over the test images. The variance of these means across the classes is ",
    createBold(formatDecimal(variance)),
    zeroShot === null ? "." : [", against ", createBold(formatDecimal(zeroShot)), " before tuning."],
    " The larger it is, the more some classes are favoured regardless of the image.",
  );
  const names = classes.class_name;
  const order = getIndices(names).sort((i, j) => classes.mean_logit[j] - classes.mean_logit[i]);
  const createTrace = (name, values, colour) => {
    const mean = getMean(values);
    return {
      name,
      mode: "markers",
      x: getIndices(order),
      y: order.map((i) => values[i] - mean),
      marker: createMarkerStyle(names, colour),
      hovertext: order.map((i) => `<b>${escapeLabel(names[i])}</b><br>${name}: mean ${formatDecimal(values[i])}`),
    };
  };
  const modelTrace = createTrace("this model", classes.mean_logit, CORRECTOR_COLOURS.nerp);
  modelTrace.hovertext = modelTrace.hovertext.map(
    (text, k) => `${text}, variance ${formatDecimal(classes.logit_variance[order[k]])}`,
  );
  const hasTickLabels = names.length <= 12;
  drawChart(
    "logits",
    [...(zeroShot === null ? [] : [createTrace("zero-shot", classes.zero_shot_mean_logit, GREY)]), modelTrace],
    {
      height: 360,
      ...TOP_LEGEND,
      xaxis: createAxis(hasTickLabels ? "" : "classes, most favoured first", {
        tickvals: hasTickLabels ? getIndices(order) : [],
        ticktext: order.map((i) => escapeLabel(names[i], 22)),
        zeroline: false,
      }),
      yaxis: createAxis("mean logit, centred over the classes"),
    },
  );
}

function showSpan(classes) {
  const fractions = classes.shift_in_base_span;
  const getGroupName = (i) => (classes.is_base[i] ? "base" : "novel");
  const groups = [
    ["base", CORRECTOR_COLOURS.none],
    ["novel", CORRECTOR_COLOURS.nerp],
  ]
    .map(([name, colour]) => ({name, colour, rows: getIndices(fractions).filter((i) => getGroupName(i) === name)}))
    .filter(({rows}) => rows.length);
  const chanceFraction = classes.shift_in_span_by_chance[0];
  setChildren(
    $("#span .description"),
    "The fraction of each prototype’s shift, t − t0, that is in the span of the zero-shot base prototypes: ",
    ...groups.map(({name, rows}) => [
      createBold(formatPercent(getMean(rows.map((i) => fractions[i])))),
      ` for ${name} classes, `,
    ]),
    `and ${formatPercent(chanceFraction)} for a random direction (dotted).`,
  );
  const traces = groups.map(({name, colour, rows}) => ({
    name,
    mode: "markers",
    x: rows.map((i) => classes.shift[i]),
    y: rows.map((i) => 100 * fractions[i]),
    marker: createMarkerStyle(fractions, colour),
    hovertext: rows.map(
      (i) => `<b>${escapeLabel(classes.class_name[i])}</b><br>${formatPercent(fractions[i])} in the span`,
    ),
  }));
  const line = {color: GREY, width: 1.5, dash: "dot"};
  drawChart("span", traces, {
    height: 360,
    ...TOP_LEGEND,
    shapes: [{type: "line", xref: "paper", x0: 0, x1: 1, y0: 100 * chanceFraction, y1: 100 * chanceFraction, line}],
    xaxis: createAxis("length of the shift", {zeroline: false}),
    yaxis: createAxis("in the span", {ticksuffix: "%", rangemode: "tozero"}),
  });
}

function showMap(view, rank) {
  const maps = filterRows(payload.maps, view);
  const map = maps.find((row) => row.rank === rank);
  $("#map").hidden = !map;
  if (!map) return;
  const formatPair = (row) => `${row.class_a} predicted as ${row.class_b}`;
  populateSelect($("#map select"), maps, map, formatPair, (selected) => showMap(view, selected.rank));

  // Labels are 0 and 1 for the pair's two classes, and 2 for any other.
  const flips = filterRows(payload.map_flips, view).find((row) => row.rank === rank) ?? {point: []};
  const corrected = [...map.original_index];
  flips.point.forEach((point, i) => (corrected[point] = flips.corrected_index[i]));
  const formatCorrectCount = (labels) =>
    createBold(formatCount(labels.filter((label, i) => label === map.true_index[i]).length));
  setChildren(
    $("#map .description"),
    `${formatPlural(map.x.length, "test image")} of a confused pair, with seed ${map.seed}, `,
    "on the first two principal components of their features. A correction changes labels, not features: ",
    [
      formatCorrectCount(map.original_index),
      " are correct before ",
      createBold(formatMethod(view)),
      ", and ",
      formatCorrectCount(corrected),
      " after.",
    ],
  );

  const names = [map.class_a, map.class_b, "another class"].map((name) => escapeLabel(name, 40));
  const panels = [
    ["true class", map.true_index],
    ["predicted, before", map.original_index],
    ["predicted, after", corrected],
  ];
  const traces = panels.flatMap(([, labels], panel) =>
    names.map((name, label) => {
      const points = getIndices(labels).filter((i) => labels[i] === label);
      return {
        name,
        legendgroup: String(label),
        showlegend: panel === (label < 2 ? 0 : 1),
        mode: "markers",
        xaxis: `x${panel + 1}`,
        x: points.map((i) => map.x[i]),
        y: points.map((i) => map.y[i]),
        marker: {color: MAP_COLOURS[label], size: 7, opacity: 0.8},
        hovertext: points.map(
          (i) =>
            `${names[map.true_index[i]]}<br>before: ${names[map.original_index[i]]}<br>after: ${names[corrected[i]]}`,
        ),
      };
    }),
  );
  const axisOptions = {showticklabels: false, showgrid: false, zeroline: false, showline: true, linecolor: GREY};
  const axes = panels.map(([title], panel) => [
    `xaxis${panel ? panel + 1 : ""}`,
    createAxis(title, {
      ...axisOptions,
      domain: [0.345 * panel, 0.345 * panel + 0.31],
      matches: panel ? "x" : undefined,
    }),
  ]);
  drawChart("map", traces, {
    height: 360,
    ...TOP_LEGEND,
    ...Object.fromEntries(axes),
    yaxis: createAxis("", axisOptions),
  });
}
