// Lines as a Plotly chart. A line has x, y, a colour, the label of its run and the kind that the legend names.
const MOST_MARKED_POINTS = 40, LONGEST_LABEL = 32;
const KINDS = {
  train: { width: 1, opacity: 0.55, symbol: "line-ns-open", mostMarked: 2 },
  val_live: { dash: "dot", symbol: "x-thin-open" },
  train_eval: { dash: "dash", symbol: "square-open" },
  spread: { dash: "dot", symbol: "x-thin-open" },
  rejected: { symbol: "x-thin-open" },
  "best against first": { symbol: "diamond" },
};
const BASELINE = { width: 1, dash: "dot", symbol: "circle-open" };
const SCREEN_OPTIONS = { displayModeBar: false, responsive: true, showTips: false };

// Plotly reads tags in its texts, and names are the user's.
function asText(text, longest = LONGEST_LABEL) {
  const letters = [...text], half = longest / 2;
  const short = letters.length > longest ? [...letters.slice(0, half), "…", ...letters.slice(1 - half)] : letters;
  return short.join("").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A run of a sweep is labelled by the settings that differ, one on each line, and those are never cut.
function runLabel(label) {
  const differences = new Map(DATA.labels).get(label);
  return differences ? asText(differences, Infinity).replaceAll(", ", "<br>") : asText(label);
}

function styleOf(line, color, count) {
  const { width = 2, dash, opacity, symbol = "circle", mostMarked = MOST_MARKED_POINTS } = line.is_baseline ? BASELINE : (KINDS[line.kind] ?? {});
  const mode = line.is_joined === false ? "markers" : count < mostMarked ? "lines+markers" : "lines";
  return { mode, opacity, line: { color, width, dash }, marker: { color, symbol, size: 8, line: { color, width: 1.5 } } };
}

function tracesOf(line, xTitle) {
  const bound = { x: line.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  const range = line.low ? [{ ...bound, y: line.low }, { ...bound, y: line.high, fill: "tonexty", fillcolor: `${line.colour}26` }] : [];
  const detail = line.low ? "<br>from %{customdata[0]:.5~g} to %{customdata[1]:.5~g}" : line.error ? " ± %{error_y.array:.2~g}" : "";
  const curve = {
    x: line.x,
    y: line.y,
    error_y: line.error && { array: line.error, thickness: 1, width: 0, color: line.colour },
    customdata: line.low?.map((low, index) => [low, line.high[index]]),
    meta: [runLabel(line.label), asText(line.key ?? line.kind)],
    hovertemplate: `%{meta[0]}<br>%{meta[1]} <b>%{y:.5~g}</b>${detail}<br>${xTitle.replace("%", "&#37;")}: %{x:,.10~r}<extra></extra>`,
    showlegend: false,
    ...styleOf(line, line.colour, line.x.length),
  };
  return [...range, curve];
}

function legendOf(lines) {
  const kinds = new Map(lines.filter((line) => line.kind).map((line) => [line.kind, line]));
  return [...kinds].map(([kind, line]) => {
    const colours = new Set(lines.filter((own) => own.kind === kind).map((own) => own.colour));
    return { x: [null], y: [null], name: asText(kind), hoverinfo: "skip", ...styleOf(line, colours.size > 1 ? "#444" : line.colour, line.x.length) };
  });
}

function drawChart(place, lines, { x, y, countsWhole, isLogarithmic }) {
  const ends = lines.flatMap((line) => [line.x[0], line.x.at(-1)]), legend = legendOf(lines);
  const axis = { automargin: true, gridcolor: "#e8e8e8", zeroline: false };
  const layout = {
    height: 330 + 19 * Math.max(legend.length - 3, 0),
    font: { family: "system-ui, sans-serif", size: 13 },
    margin: { l: 44, r: 14, t: 30, b: 44 },
    xaxis: { ...axis, title: { text: x }, dtick: countsWhole && Math.max(...ends) - Math.min(...ends) < 10 ? 1 : undefined, tickangle: 0 },
    yaxis: { ...axis, title: { text: y }, type: isLogarithmic ? "log" : "linear", minorloglabels: "complete", exponentformat: "e" },
    showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false, maxheight: 0.5 },
    hovermode: "closest",
    hoverdistance: -1,
    hoverlabel: { bgcolor: "white", font: { size: 14, color: "#1c1c1c" } },
    // A finger that drags means to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  Plotly.react(place, [...lines.flatMap((line) => tracesOf(line, x)), ...legend], layout, SCREEN_OPTIONS);
}
