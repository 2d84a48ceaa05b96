"use strict";

const WAVE = Number(document.querySelector("main").dataset.wave);
const SIDE = 384; // The most pixels that a tile gets, unless it has more elements.
const LARGEST_CELL = 14;
const STRIPE = 6; // Pixels across one replica's stripe.
const ALARM = 0xff150fa5; // Dark red, as a pixel's bytes.
const LISTED_REPLICAS = 4;
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const tip = document.getElementById("tip");

function showTip(text, x, y) {
  tip.textContent = text;
  tip.hidden = false;
  const place = (start, size, room) =>
    `${Math.max(0, start + 20 + size < room ? start + 20 : start - size - 8)}px`;
  tip.style.left = "0";
  tip.style.left = place(x, tip.offsetWidth, document.documentElement.clientWidth);
  tip.style.top = place(y, tip.offsetHeight, innerHeight);
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Int32Array(await new Response(stream).arrayBuffer());
}

function coordinates({ shape, axes }, cell) {
  const indices = shape.map((size, axis) => {
    const stride = shape.slice(axis + 1).reduce((a, b) => a * b, 1);
    return Math.floor(cell / stride) % size;
  });
  const named = shape.length === 2 && axes[0] !== "row";
  return indices.map((index, axis) => (named ? `${axes[axis]}=${index}` : index)).join(", ");
}

function describe(view, cell) {
  const { thread, register, bank, offset, ways } = view.tables;
  const cells = view.rows * view.columns;
  const lines = [`${view.name}[${coordinates(view, cell)}]`];
  const replicas = thread ? thread.length / cells : 0;
  for (let replica = 0; replica < Math.min(replicas, LISTED_REPLICAS); replica++) {
    const at = replica * cells + cell;
    const wave = Math.floor(thread[at] / WAVE);
    lines.push(`wave ${wave}, lane ${thread[at] % WAVE}, register ${register[at]}`);
  }
  if (replicas > LISTED_REPLICAS) lines.push(`and ${replicas - LISTED_REPLICAS} more replicas`);
  if (bank) lines.push(`bank ${bank[cell]}, offset ${offset[cell]}`);
  else lines.push("no bank: it is in registers");
  if (bank && ways[cell] > 1) lines.push(`${ways[cell]}-way bank conflict`);
  return lines.join("\n");
}

// The tile with nothing pointed at. Replicas take turns in diagonal stripes.
function backdrop({ rows, columns, tables: { pixels, ways } }, width, height) {
  const image = new ImageData(columns * width, rows * height);
  const stripes = pixels.length / (rows * columns);
  new Int32Array(image.data.buffer).forEach((_, at, words) => {
    const [x, y] = [at % image.width, Math.floor(at / image.width)];
    const cell = Math.floor(y / height) * columns + Math.floor(x / width);
    const conflict = ways?.[cell] > 1 && (x + y) % (2 * STRIPE) < 2;
    words[at] = conflict ? ALARM : pixels[cell * stripes + (Math.floor((x + y) / STRIPE) % stripes)];
  });
  return image;
}

async function setUp(figure) {
  const view = JSON.parse(figure.dataset.view);
  for (const name in view.tables) view.tables[name] = await unpack(view.tables[name]);
  const { rows, columns, tables } = view;
  const cells = rows * columns;
  const width = Math.max(2, Math.min(LARGEST_CELL, Math.floor(SIDE / Math.max(rows, columns))));
  const height = rows === 1 ? 2 * LARGEST_CELL : width;
  const canvas = figure.querySelector("canvas");
  Object.assign(canvas, { width: columns * width, height: rows * height });
  const context = canvas.getContext("2d");
  const image = backdrop(view, width, height);
  const paint = () => context.putImageData(image, 0, 0);
  const box = (at) => [(at % columns) * width, Math.floor(at / columns) * height, width, height];
  let current = 0;

  // Darkens all that the same thread holds or, in a shared tile, all that is in the same bank.
  function show(cell) {
    current = cell;
    paint();
    const kin = tables.thread ?? tables.bank;
    context.fillStyle = "#000a";
    kin.forEach((value, at) => value === kin[cell] && context.fillRect(...box(at % cells)));
    const [x, y] = box(cell);
    context.lineWidth = 2;
    context.strokeRect(x - 2, y - 2, width + 4, height + 4);

    const { left, top } = canvas.getBoundingClientRect();
    showTip(describe(view, cell), left + x, top + y);
  }

  function showAt(row, column) {
    const within = (index, count) => Math.max(0, Math.min(count - 1, Math.floor(index)));
    show(within(row, rows) * columns + within(column, columns));
  }

  function hide() {
    tip.hidden = true;
    paint();
  }

  canvas.onpointermove = (event) => showAt(event.offsetY / height, event.offsetX / width);
  canvas.onpointerdown = canvas.onpointermove;
  canvas.onpointerleave = (event) => event.pointerType === "touch" || hide();
  canvas.onfocus = () => show(current);
  canvas.onblur = hide;
  canvas.onkeydown = (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const [down, across] = ARROWS[event.key];
    showAt(Math.floor(current / columns) + down, (current % columns) + across);
  };
  paint();
}

for (const chart of document.querySelectorAll("svg")) {
  chart.onpointermove = chart.onpointerdown = ({ target, clientX, clientY }) => {
    if (target.dataset.tip) showTip(target.dataset.tip, clientX, clientY);
    else tip.hidden = true;
  };
  chart.onpointerleave = (event) => event.pointerType === "touch" || (tip.hidden = true);
}

Promise.all([...document.querySelectorAll("figure")].map(setUp)).then(() => {
  document.body.dataset.ready = "true";
});
