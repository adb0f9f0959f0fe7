// Draws a panel for each of `names` from RUNS. Names are the user's, so they only ever go into the page as text.
const WIDTH = 560, HEIGHT = 300, LEFT = 56, RIGHT = 24, TOP = 10, BOTTOM = 38;
const LOGARITHMIC_FROM = 100, MOST_MARKED_POINTS = 40, MOST_READOUT_LINES = 24;
const LINES = {
  train: { "stroke-width": 1, opacity: 0.5 },
  val_live: { "stroke-dasharray": "2 3" },
  train_eval: { "stroke-dasharray": "7 4" },
};

const byId = (id) => document.getElementById(id);
const curves = RUNS.flatMap((run, number) =>
  run.groups.flatMap(({ axes, curves }) => curves.map(([split, names, key, values]) => ({ run, number, axes, split, names, key, values }))));
const hiddenSplits = new Set();

function add(parent, tag, attributes = {}, text = "") {
  const isDrawn = tag === "svg" || parent instanceof SVGElement;
  const child = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function written(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", { maximumSignificantDigits: 5, notation: size >= 1e5 ? "compact" : "standard" });
}

function roundTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (high - low) / size <= 7);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step + 0);
}

function scaleOf(values, from, to, isLogarithmic = false) {
  const measure = isLogarithmic ? Math.log10 : (value) => value;
  let low = measure(values.reduce((a, b) => Math.min(a, b))), high = measure(values.reduce((a, b) => Math.max(a, b)));
  const margin = high > low ? (high - low) * 0.03 : Math.abs(low) * 0.05 || 1;
  [low, high] = [low - margin, high + margin];
  let ticks;
  if (!isLogarithmic) ticks = roundTicks(low, high);
  else if (high - low > 2) ticks = roundTicks(low, high).filter(Number.isInteger).map((power) => 10 ** power);
  else ticks = roundTicks(10 ** low, 10 ** high);
  return { ticks, place: (value) => from + ((measure(value) - low) / (high - low)) * (to - from) };
}

function chosenLines(name) {
  const ticked = [...byId("runs").querySelectorAll("input")].map((box) => box.checked);
  const lines = curves
    .filter((curve) => curve.names.includes(name))
    .filter((curve) => ticked[curve.number] && !hiddenSplits.has(curve.split))
    .map((curve) => ({ ...curve, points: curve.axes[byId("axis").value].map((x, index) => [x, curve.values[index]]) }));
  const start = byId("start").value * Math.max(0, ...lines.map((line) => line.points.at(-1)[0]));
  for (const line of lines) line.points = line.points.filter(([x]) => x >= start);
  return lines;
}

function wantsLogarithm(values) {
  if (byId("scale").value !== "automatic") return byId("scale").value === "logarithmic";
  const lowest = values.reduce((a, b) => Math.min(a, b), Infinity);
  return lowest > 0 && values.some((value) => value > LOGARITHMIC_FROM * lowest);
}

function drawAxes(svg, x, y) {
  for (const tick of x.ticks) {
    add(svg, "line", { x1: x.place(tick), x2: x.place(tick), y1: TOP, y2: HEIGHT - BOTTOM, stroke: "#eee" });
    add(svg, "text", { class: "x", x: x.place(tick), y: HEIGHT - BOTTOM + 14, "text-anchor": "middle" }, written(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y.place(tick), y2: y.place(tick), stroke: "#e4e4e4" });
    add(svg, "text", { x: LEFT - 6, y: y.place(tick) + 4, "text-anchor": "end" }, written(tick));
  }
  add(svg, "text", { class: "axis", x: (LEFT + WIDTH - RIGHT) / 2, y: HEIGHT - 6, "text-anchor": "middle" }, byId("axis").value);
}

function drawLine(svg, line, x, y, canShow) {
  const colour = line.run.colour, group = add(svg, "g", { class: "curve", stroke: colour, "stroke-width": 2, ...LINES[line.split] });
  // A value that is not finite leaves a gap.
  const moves = line.points.map(([at, value], index) =>
    canShow(value) ? `${index && canShow(line.points[index - 1][1]) ? "L" : "M"}${x.place(at).toFixed(1)} ${y.place(value).toFixed(1)}` : "");
  add(group, "path", { d: moves.join(""), fill: "none", "stroke-linejoin": "round" });
  if (line.points.length < (line.split === "train" ? 2 : MOST_MARKED_POINTS)) {
    for (const [at, value] of line.points.filter(([, value]) => canShow(value))) {
      add(group, "circle", { cx: x.place(at), cy: y.place(value), r: 2.5, fill: colour, stroke: "none" });
    }
  }
}

function readOut(event, svg, lines, x) {
  const frame = svg.getBoundingClientRect(), pointer = ((event.clientX - frame.left) * WIDTH) / frame.width;
  const readout = byId("readout"), distance = (point) => Math.abs(x.place(point[0]) - pointer);
  readout.replaceChildren();
  for (const line of lines.filter((line) => line.points.length).slice(0, MOST_READOUT_LINES)) {
    const [at, value] = line.points.reduce((a, b) => (distance(b) < distance(a) ? b : a)), row = add(readout, "div");
    add(row, "span", { class: "swatch", style: `background: ${line.run.colour}` });
    row.append(` ${line.run.label}  ${line.key} ${value === null ? "not finite" : written(value)} at ${written(at)}`);
  }
  readout.hidden = false;
  readout.style.left = `${Math.max(Math.min(event.clientX + 16, innerWidth - readout.offsetWidth - 24), 0)}px`;
  readout.style.top = `${Math.max(Math.min(event.clientY + 16, innerHeight - readout.offsetHeight - 8), 0)}px`;
}

function drawPanel(name) {
  const panel = add(byId("panels"), "section"), lines = chosenLines(name);
  add(add(panel, "h3", {}, name), "button", { title: "Remove this panel" }, "×").onclick = () => {
    names.splice(names.indexOf(name), 1);
    draw();
  };
  const finite = lines.flatMap((line) => line.points).filter(([, value]) => value !== null);
  const isLogarithmic = wantsLogarithm(finite.map(([, value]) => value));
  const canShow = (value) => value !== null && (value > 0 || !isLogarithmic), points = finite.filter(([, value]) => canShow(value));
  if (!points.length) return add(panel, "p", { class: "note" }, "No values to show.");
  const svg = add(panel, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name });
  const x = scaleOf(points.map(([at]) => at), LEFT, WIDTH - RIGHT);
  const y = scaleOf(points.map(([, value]) => value), HEIGHT - BOTTOM, TOP, isLogarithmic);
  drawAxes(svg, x, y);
  for (const line of lines) drawLine(svg, line, x, y, canShow);
  svg.onpointermove = (event) => readOut(event, svg, lines, x);
  svg.onpointerleave = () => (byId("readout").hidden = true);
}

function draw() {
  byId("panels").replaceChildren();
  names.forEach(drawPanel);
  if (!curves.length) add(byId("panels"), "p", {}, "Nothing has been logged yet.");
}

for (const name of [...new Set(curves.map((curve) => curve.names[0]))].sort()) add(byId("more"), "option", { value: name }, name);
for (const split of new Set(curves.map((curve) => curve.split).filter(Boolean))) {
  const label = add(byId("splits"), "label");
  add(label, "input", { type: "checkbox", checked: "" }).oninput = ({ target }) => hiddenSplits[target.checked ? "delete" : "add"](split);
  add(add(label, "svg", { width: 26, height: 8 }), "path", { d: "M0 4H26", stroke: "black", "stroke-width": 2, ...LINES[split] });
  label.append(split);
}
byId("more").onchange = ({ target }) => {
  if (target.value && !names.includes(target.value)) names.unshift(target.value);
  target.value = "";
};
byId("controls").oninput = byId("controls").onchange = draw;
draw();
