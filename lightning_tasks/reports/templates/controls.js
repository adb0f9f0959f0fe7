// The reader's choices, and the panels that follow from them. The address holds the choices, so that a reload, a
// bookmark and Back from another page all return to them.
const LOGARITHMIC_FROM = 100;
const byId = (id) => document.getElementById(id);
const curves = DATA.series.flatMap(({ label, colour, groups }) =>
  groups.flatMap(({ axes, curves }) =>
    curves.map(([kind, names, key, y, low, high]) => ({ label, colour, axes, kind, names, key, y, low, high }))));
const allNames = [...new Set(curves.map((curve) => curve.names[0]))].sort();
let names = [];

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const boxes = (name) => [...document.querySelectorAll(`input[name=${name}]`)];
const unticked = (name) => boxes(name).filter((box) => !box.checked).map((box) => box.value);

function chosenLines(name) {
  const [runs, splits] = [unticked("run"), unticked("split")], axis = byId("axis").value;
  const lines = curves.filter((curve) => curve.names.includes(name) && !runs.includes(curve.label) && !splits.includes(curve.kind));
  return lines.flatMap((line) => {
    // Each run loses the same fraction of its own length, so a short one does not vanish beside a long one.
    const ofRun = lines.filter((own) => own.label === line.label);
    const start = byId("start").value * Math.max(0, ...ofRun.map((own) => own.axes[axis].at(-1)));
    const first = line.axes[axis].findIndex((x) => x >= start), rest = (values) => values?.slice(first);
    return first < 0 ? [] : { ...line, x: rest(line.axes[axis]), y: rest(line.y), low: rest(line.low), high: rest(line.high) };
  });
}

function wantsLogarithm(lines) {
  if (byId("scale").value !== "automatic") return byId("scale").value === "logarithmic";
  const values = lines.flatMap((line) => line.y).filter((value) => value !== null);
  const lowest = values.reduce((a, b) => Math.min(a, b), Infinity);
  return lowest > 0 && values.some((value) => value > LOGARITHMIC_FROM * lowest);
}

function drawMetric(place, name) {
  const lines = chosenLines(name), x = byId("axis").value;
  drawChart(place, lines, { x, countsWhole: x !== "seconds", isLogarithmic: wantsLogarithm(lines) });
}

function drawFindings() {
  const runs = unticked("run");
  DATA.charts.forEach((chart, number) => {
    const lines = chart.lines.filter((line) => line.of.some((own) => !runs.includes(DATA.series[own].label))).map((line) => {
      const [x, y, error] = line.points[0].map((_, column) => line.points.map((point) => point[column]));
      return { ...line, x, y, error };
    });
    drawChart(byId(`finding-${number}`), lines, { ...chart, countsWhole: chart.x === "cycle" });
  });
}

function drawPanels() {
  for (const panel of [...byId("panels").children]) {
    if (names.includes(panel.title)) continue;
    Plotly.purge(panel.lastChild);
    panel.remove();
  }
  for (const name of names) {
    let panel = [...byId("panels").children].find((own) => own.title === name);
    if (!panel) {
      const heading = add((panel = add(byId("panels"), "section", { title: name })), "h3");
      add(heading, "span", { textContent: name });
      add(heading, "button", { textContent: "×", ariaLabel: `Remove ${name}` }).onclick = () => keep(names.filter((own) => own !== name));
      add(panel, "div", { className: "chart", title: "" });
    }
    drawMetric(panel.lastChild, name);
  }
}

function drawBrowsed() {
  byId("browsed").hidden = byId("keep").disabled = !byId("metric").value;
  if (byId("metric").value) drawMetric(byId("browsed"), byId("metric").value);
}

function keep(chosen) {
  names = [...new Set(chosen)];
  drawPanels();
  saveChoices();
}

function saveChoices() {
  const choices = new URLSearchParams(["axis", "scale", "start", "metric"].map((id) => [id, byId(id).value]));
  for (const [key, values] of Object.entries({ panel: names, "no-run": unticked("run"), "no-split": unticked("split") })) {
    for (const value of values) choices.append(key, value);
  }
  history.replaceState(null, "", `#${choices}`);
}

function restoreChoices() {
  const choices = new URLSearchParams(location.hash.slice(1));
  for (const [id, first] of Object.entries({ axis: DATA.x, scale: "automatic", start: 0, metric: "" })) {
    byId(id).value = choices.get(id) ?? first;
    byId(id).value ||= first;
  }
  for (const box of [...boxes("run"), ...boxes("split")]) box.checked = !choices.getAll(`no-${box.name}`).includes(box.value);
  names = choices.has("axis") ? choices.getAll("panel") : DATA.names.filter((name) => curves.some((curve) => curve.names.includes(name)));
  drawAll();
}

function drawAll() {
  drawFindings();
  drawPanels();
  drawBrowsed();
}

for (const name of allNames) add(byId("metric"), "option", { value: name, textContent: name });
for (const split of new Set(curves.map((curve) => curve.kind).filter(Boolean))) {
  const label = add(byId("splits"), "label");
  add(label, "input", { type: "checkbox", name: "split", value: split, autocomplete: "off" });
  label.append(split);
}
byId("empty").hidden = curves.length > 0;
byId("keep").onclick = () => keep([...names, byId("metric").value]);
for (const image of document.querySelectorAll("figure img")) image.onclick = () => image.closest("figure").classList.toggle("whole");
document.onchange = ({ target }) => {
  (target.id === "metric" ? drawBrowsed : drawAll)();
  saveChoices();
};
onhashchange = restoreChoices;
restoreChoices();
