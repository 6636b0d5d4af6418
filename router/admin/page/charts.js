// Hit rate and time to first token over time.

const MARGIN = { left: 46, right: 4, top: 6, bottom: 20 };
const CHARTS = {
  hit: {
    series: [{ field: "hit_rate", label: "of tokens", colour: "cached" }],
    format: percent,
    top: () => 1,
    absent: "Drawn once workers report cached tokens.",
  },
  ttft: {
    series: [
      { field: "ttft_p50_s", label: "p50", colour: "elsewhere" },
      { field: "ttft_p90_s", label: "p90", colour: "partial_block" },
    ],
    format: seconds,
    top: roundUp,
    absent: "Drawn once a streamed reply has ended.",
  },
};
const pointers = {}; // by chart: how far from its left edge the pointer is

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 0.001)));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

/** The stretches of points that have a value. A pause in the traffic is a gap, and not a zero. */
function stretches(points, field) {
  const found = [[]];
  for (const point of points) {
    if (point[field] == null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

function curves(points, { field, colour }, x, y, shaded) {
  return stretches(points, field).flatMap((stretch) => {
    const line = `M${stretch.map((point) => `${x(point.at)},${y(point[field])}`).join("L")}h0`;
    const area = `${line}V${y(0)}H${x(stretch[0].at)}Z`;
    const style = tone(colour);
    return [shaded && shape("path", { class: "area", d: area, style }), shape("path", { class: "curve", d: line, style })];
  });
}

function showChart(name, points) {
  const chart = CHARTS[name];
  const values = points.flatMap((point) => chart.series.map(({ field }) => point[field])).filter((v) => v != null);
  if (!values.length) {
    show(`${name}-legend`);
    return show(`${name}-chart`, empty(chart.absent));
  }
  const { clientWidth: width, clientHeight: height } = $(`${name}-chart`);
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const [end, top] = [points.at(-1).at, chart.top(Math.max(...values))];
  const first = points.find((point) => point[chart.series[0].field] != null);
  const span = 60 * Math.max(1, Math.ceil((end - first.at) / 60));
  const shown = points.filter((point) => point.at >= end - span);
  const x = (at) => +(right - ((end - at) / span) * (right - MARGIN.left)).toFixed(1);
  const y = (value) => +(bottom - (value / top) * (bottom - MARGIN.top)).toFixed(1);
  const away = (point) => Math.abs(x(point.at) - (pointers[name] ?? right));
  const read = shown.reduce((best, point) => (away(point) < away(best) ? point : best));
  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
    shape("text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, value ? chart.format(value) : "0"),
  ]);
  const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([age, anchor]) =>
    shape("text", { x: x(end - age), y: height - 2, "text-anchor": anchor }, age ? `${age < 60 ? `${age} s` : `${age / 60} min`} ago` : "now"),
  );
  const cursor = name in pointers && shape("line", { class: "cursor", x1: x(read.at), x2: x(read.at), y1: y(top), y2: y(0) });
  const labels = chart.series.map(({ field, label }) => `${chart.format(read[field])} ${label}`);
  const lines = chart.series.flatMap((series, index) => curves(shown, series, x, y, index === 0));
  show(`${name}-legend`, chart.series.map(({ colour }, index) => key(colour, labels[index])));
  show(`${name}-chart`, shape("svg", { role: "img", "aria-label": labels.join(", ") }, grid, times, lines, cursor));
}

function watchCharts(redraw) {
  for (const name of Object.keys(CHARTS)) {
    const box = $(`${name}-chart`);
    new ResizeObserver(redraw).observe(box);
    box.addEventListener("pointermove", (event) => {
      pointers[name] = event.clientX - box.getBoundingClientRect().left;
      redraw();
    });
    box.addEventListener("pointerleave", () => {
      delete pointers[name];
      redraw();
    });
  }
}
