// The entry point. A view is the selected dataset, scope and correction, and every section renders from it.

const SCOPE_LABELS = {novel: "novel", base: "base", all: "all competing"};

const formatDataset = ({dataset, tuner}) => `${dataset} · ${tuner}`;

/** Return the view in this run that best matches `requested`, and the options for its controls. */
function resolveView(requested) {
  const {dataset, tuner} = findRow(payload.scopes, {dataset: requested.dataset, tuner: requested.tuner});
  const scopes = Object.keys(SCOPE_LABELS).filter((scope) => findRow(payload.scopes, {dataset, tuner, scope}));
  const scope = scopes.includes(requested.scope) ? requested.scope : scopes[0];
  const methods = filterRows(payload.results, {dataset, tuner});
  const methodsWithFlips = methods.filter((method) => findGain(method, scope)?.flips);
  const method =
    methods.find((candidate) => formatMethod(candidate) === formatMethod(requested)) ??
    methodsWithFlips.find((candidate) => candidate.corrector === "nerp") ??
    methodsWithFlips[0] ??
    methods.at(-1);
  return {
    view: {dataset, tuner, scope, corrector: method.corrector, evidence: method.evidence},
    scopes,
    methods,
    method,
  };
}

function showView(requested) {
  const {view, scopes, methods, method} = resolveView(requested);
  const updateView = (change) => {
    const next = {...view, ...change};
    if (next.dataset !== view.dataset) for (const input of document.querySelectorAll("input")) input.value = "";
    showView(next);
  };
  const datasets = uniqueBy(payload.scopes, formatDataset);
  const current = datasets.find((row) => formatDataset(row) === formatDataset(view));
  populateSelect($("#select-dataset"), datasets, current, formatDataset, ({dataset, tuner}) =>
    updateView({dataset, tuner}),
  );
  populateSelect(
    $("#select-scope"),
    scopes,
    view.scope,
    (scope) => SCOPE_LABELS[scope],
    (scope) => updateView({scope}),
  );
  populateSelect($("#select-method"), methods, method, formatMethod, ({corrector, evidence}) =>
    updateView({corrector, evidence}),
  );

  showOverview(view, updateView);
  showAccuracy(view, updateView);
  showPairs(view);
  showDiagnostics(view);
  showCalibration(view, getDefaultCalibration(view));
  showFlips(view);
  showRecall(view);
}

showView({});
