// Axes and marks in SVG. Names reach the page through textContent alone, so they stay text.

function decimal(value) {
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e7)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return value.toLocaleString("en", { maximumSignificantDigits: 4 });
}

function logAxis(low, high, title, format = decimal) {
  const decades = Math.log10(high / low);
  const steps = decades > 3.5 ? [1] : decades > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / 8)) {
    ticks.push(...steps.map((step) => step * 10 ** power).filter((tick) => low <= tick && tick <= high));
  }
  return { title, format, ticks, share: (value) => (value > 0 ? Math.log10(value / low) / decades : 0) };
}

function linearAxis(low, high, title, { format = decimal, leastStep = 0 } = {}) {
  const rough = Math.max((high - low) / 8, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) ticks.push(index * step + 0);
  return { title, format, ticks, share: (value) => (value - low) / (high - low) };
}

// Clears `svg`, draws the axes and returns the means to draw on them. What is off an axis lands on its edge.
// `headroom` is kept free above them.
function chart(svg, horizontal, vertical, headroom = 0) {
  const [left, right, top, bottom] = [60, svg.clientWidth - 14, 14 + headroom, svg.clientHeight - 42];
  const within = (share) => Math.min(Math.max(share || 0, 0), 1);
  const x = (value) => left + within(horizontal.share(value)) * (right - left);
  const y = (value) => bottom - within(vertical.share(value)) * (bottom - top);

  function add(tag, attributes, text = "") {
    const element = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return svg.appendChild(element);
  }
  const line = (x1, y1, x2, y2, style) => add("line", { x1, y1, x2, y2, class: style });
  const dot = (cx, cy, r, style, tip) => add("circle", { cx, cy, r, class: `mark ${style}`, "data-tip": tip });

  function label(atX, atY, text) {
    const leftward = atX > (left + right) / 2;
    const place = { x: atX + (leftward ? -6 : 6), y: atY - 6, "text-anchor": leftward ? "end" : "start" };
    add("text", { ...place, class: "label" }, text);
  }

  // With a view box, a chart that could not be redrawn in time is scaled, not cut off.
  svg.setAttribute("viewBox", `0 0 ${svg.clientWidth} ${svg.clientHeight}`);
  svg.replaceChildren();
  let free = 0; // Where the last label ends, at about 7 pixels a character.
  for (const tick of horizontal.ticks) {
    const text = horizontal.format(tick);
    line(x(tick), top, x(tick), bottom, "grid");
    if (x(tick) - 3.5 * text.length < free) continue;
    add("text", { x: x(tick), y: bottom + 17, "text-anchor": "middle" }, text);
    free = x(tick) + 3.5 * text.length + 4;
  }
  for (const tick of vertical.ticks) {
    line(left, y(tick), right, y(tick), "grid");
    add("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, vertical.format(tick));
  }
  add("text", { x: (left + right) / 2, y: bottom + 37, "text-anchor": "middle" }, horizontal.title);
  const turned = `translate(11 ${(top + bottom) / 2}) rotate(-90)`;
  add("text", { transform: turned, "text-anchor": "middle" }, vertical.title);
  return { x, y, left, right, top, bottom, add, line, dot, label };
}

function dotSize(count) {
  return count > 400 ? 2.4 : count > 100 ? 3.2 : 4.2;
}

// Draws now, and whenever a chart's width changes: with the window, in a dialog, or for printing.
function drawAndRedraw(draw) {
  const charts = [...document.querySelectorAll("svg[id]")];
  let drawnAt;
  function redraw() {
    const widths = charts.map((svg) => svg.clientWidth).join();
    if (widths !== drawnAt) draw();
    drawnAt = widths;
  }
  redraw();
  const observer = new ResizeObserver(redraw);
  for (const svg of charts) observer.observe(svg);
  matchMedia("print").addEventListener("change", redraw);
}

function showTip(text, x = 0, y = 0) {
  const tip = document.getElementById("tip");
  tip.textContent = text ?? "";
  tip.hidden = !text;
  tip.style.left = `${Math.max(Math.min(x + 12, innerWidth - tip.offsetWidth - 24), 0)}px`;
  tip.style.top = `${y + 16}px`;
}

addEventListener("mousemove", (event) => showTip(event.target.dataset?.tip, event.clientX, event.clientY));

// Lets the pointer and the keyboard choose among `dots`, each of which has `data-place`. The chart is one tab stop.
function chooseAmong(svg, dots, choose) {
  const centre = (dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value];
  let index = 0;

  function point(to) {
    dots[index].classList.remove("current");
    index = Math.min(Math.max(to, 0), dots.length - 1);
    dots[index].classList.add("current");
    const box = dots[index].getBoundingClientRect();
    showTip(dots[index].dataset.tip, box.right, box.top);
  }

  if (!dots.length) return;
  dots.sort((one, other) => centre(one)[0] - centre(other)[0]);
  svg.onfocus = () => svg.matches(":focus-visible") && point(index);
  svg.onblur = () => showTip();
  svg.onkeydown = (event) => {
    const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: Infinity }[event.key];
    if (to !== undefined) point(to);
    else if (event.key === "Enter" || event.key === " ") choose(Number(dots[index].dataset.place));
    else return;
    event.preventDefault();
  };
  // A dot is smaller than a fingertip, so a near miss counts.
  svg.onclick = (event) => {
    const box = svg.getBoundingClientRect();
    const gap = (dot) => Math.hypot(box.left + centre(dot)[0] - event.clientX, box.top + centre(dot)[1] - event.clientY);
    const nearest = dots.includes(event.target) ? event.target : dots.reduce((a, b) => (gap(b) < gap(a) ? b : a));
    if (gap(nearest) < 20) choose(Number(nearest.dataset.place));
  };
}
