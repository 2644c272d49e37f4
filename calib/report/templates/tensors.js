const dialog = document.getElementById("tensor");
let opened = 0;
for (const row of listings.tensors.rows) data.tensors[row.dataset.tensor].name = textOf(row.cells[0]);

function drawRanges() {
  const svg = document.getElementById("ranges");
  const count = data.tensors.length;
  const horizontal = linearAxis(0.5, count + 0.5, "tensors in graph order", { leastStep: 1 });
  const { x, y, line, dot } = chart(svg, horizontal, logAxis(...data.limits, "|x|"));
  const dots = data.tensors.flatMap(({ name, range, peak, state }, place) => {
    if (state) return [];
    const across = x(place + 1);
    if (peak > range) line(across, y(range), across, y(peak), "caution").setAttribute("stroke-width", dotSize(count) / 2);
    const drawn = dot(across, y(range), dotSize(count), "kept", `${name}\nrange ${decimal(range)}, peak ${decimal(peak)}`);
    drawn.dataset.place = place;
    return drawn;
  });
  chooseAmong(svg, dots, (place) => listings.tensors.reveal(place) && showTensor(place));
}

function drawHistogram({ range, span: [low, high], log, bars }) {
  const counts = bars.match(/../g).map((hex) => (hex === "00" ? 0 : 2 ** ((parseInt(hex, 16) - 1) / 6)));
  const edge = (bin) => (log ? low * (high / low) ** (bin / counts.length) : (high * bin) / counts.length);
  const end = Math.max(high, range ?? 0);
  const horizontal = log ? logAxis(Math.min(low, (range ?? Infinity) / 2), end * 1.2, "|x|") : linearAxis(0, end * 1.02, "|x|");
  const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
  const vertical = logAxis(0.6, 2 * Math.max(...counts, 5), "values", compact);
  const { x, y, top, bottom, add, line, label } = chart(document.getElementById("histogram"), horizontal, vertical);
  counts.forEach((count, bin) => {
    if (!count) return;
    const [from, to] = [x(edge(bin)), x(edge(bin + 1))];
    const style = range !== null && edge(bin) >= range ? "caution" : "kept";
    add("rect", { x: from, y: y(count), width: Math.max(to - from - 0.6, 1), height: bottom - y(count), class: style });
  });
  if (range === null) return;
  line(x(range), top, x(range), bottom, "threshold");
  label(x(range), top + 16, `range ${decimal(range)}`);
}

function showTensor(place) {
  opened = (place + data.tensors.length) % data.tensors.length;
  const tensor = data.tensors[opened];
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  document.getElementById("tensor-name").textContent = tensor.name;
  const facts = tensor.facts.flatMap((text, index) => (text ? [element("dt", data.labels[index]), element("dd", text)] : []));
  dialog.querySelector("dl").replaceChildren(...facts);
  dialog.querySelector(".remedy").textContent = tensor.finding || data.states[tensor.state];
  if (!dialog.open) dialog.showModal();
  drawHistogram(tensor);
}

listings.tensors.body.addEventListener("click", (event) => {
  const place = event.target.closest("[data-tensor]")?.dataset.tensor;
  if (place !== undefined) showTensor(Number(place));
});
dialog.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) showTensor(opened + step);
};
document.getElementById("previous").onclick = () => showTensor(opened - 1);
document.getElementById("next").onclick = () => showTensor(opened + 1);
document.getElementById("close").onclick = () => dialog.close();
drawAndRedraw(() => {
  drawRanges();
  if (dialog.open) drawHistogram(data.tensors[opened]);
});
