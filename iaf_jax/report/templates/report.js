const data = JSON.parse(document.getElementById("data").textContent);
const config = { displayModeBar: false, showSendToCloud: false, scrollZoom: false }; // The bar offers an upload.
const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.layout) Plotly.Plots.resize(target);
});

const panels = Object.entries(data.charts).flatMap(([id, charts]) =>
  charts.map((chart) => [document.getElementById(id).appendChild(document.createElement("div")), chart]));
for (const [panel, chart] of panels) {
  panel.style.cssText = `height: ${chart.layout.height}px; overflow: hidden`;
  Plotly.newPlot(panel, chart.data, { ...chart.layout, dragmode: false }, config);
  resizing.observe(panel);
}

const hiddenNames = new Set();

function unpack(text, Type) {
  return new Type(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
}

function traces(scene, view, cutaway) {
  const xyz = unpack(scene.xyz, Uint16Array);
  const hiding = unpack(scene.hiding, Uint8Array);
  const values = unpack(view.values, view.kind === "categories" ? Uint16Array : Uint8Array);
  const shown = [...hiding.keys()].filter((row) => !(cutaway && hiding[row]));
  const size = Math.min(6, Math.max(1.8, 450 / Math.sqrt(shown.length)));
  const trace = (rows, marker, name) => {
    const [x, y, z] = [0, 1, 2].map((axis) => Float32Array.from(rows, (row) => xyz[3 * row + axis] * scene.step));
    const showlegend = name !== undefined;
    const style = { type: "scatter3d", mode: "markers", hoverinfo: "skip", marker: { size, ...marker } };
    return { x, y, z, name, showlegend, visible: hiddenNames.has(name) ? "legendonly" : true, ...style };
  };
  if (view.kind === "categories") {
    const members = view.legend.map(() => []);
    for (const row of shown) members[values[row]].push(row);
    return view.legend.map(({ name, color }, n) => trace(members[n], { color }, name)).filter(({ x }) => x.length);
  }
  if (view.kind === "quantity") {
    const color = shown.map((row) => values[row] / 255);
    return [trace(shown, { color, colorscale: "Viridis", cmin: 0, cmax: 1, showscale: true })];
  }
  return [trace(shown, { color: shown.map((row) => `rgb(${values.subarray(3 * row, 3 * row + 3)})`) })];
}

if (data.scenes.length) {
  const [scenePicker, viewPicker, cutaway, cloud, note] =
    ["scene", "view", "cutaway", "cloud", "hidden"].map((id) => document.getElementById(id));
  // Plotly's own record of the camera lags behind the one that it draws with.
  const liveCamera = () => cloud._fullLayout.scene._scene.getCamera();
  let drawn = null;

  const draw = () => {
    const scene = data.scenes[scenePicker.selectedIndex];
    const view = scene.views.find(({ title }) => title === viewPicker.value) ?? scene.views[0];
    viewPicker.replaceChildren(...scene.views.map(({ title }) => new Option(title, title, false, title === view.title)));
    cutaway.disabled = scene.hidden_errors === null;
    note.hidden = cutaway.disabled || !cutaway.checked;
    note.textContent = `The hidden ceiling and walls hold ${scene.hidden_errors}% of this scene's errors. ` +
      "They stay hidden as you turn it; untick the box to see them.";
    const camera = scene === drawn ? liveCamera() : { eye: { x: -0.8, y: -1.3, z: 1.4 } };
    const [axis, narrow] = [{ visible: false }, cloud.clientWidth < 600];
    drawn = scene;
    return Plotly.react(cloud, traces(scene, view, cutaway.checked), {
      scene: { aspectmode: "data", xaxis: { ...axis }, yaxis: { ...axis }, zaxis: { ...axis }, camera },
      legend: { itemsizing: "constant", ...(narrow ? { orientation: "h", y: 0 } : { font: { size: 14 }, y: 0.5 }) },
      margin: { l: 0, r: 0, t: 0, b: 0 },
    }, config);
  };

  const move = (turn, tilt, zoom) => {
    const { eye, center } = liveCamera();
    const [x, y, z] = ["x", "y", "z"].map((axis) => eye[axis] - center[axis]);
    const [reach, heading] = [zoom * Math.hypot(x, y, z), Math.atan2(y, x) + turn];
    const pitch = Math.max(-1.5, Math.min(1.5, Math.atan2(z, Math.hypot(x, y)) + tilt));
    const flat = reach * Math.cos(pitch);
    const moved = { x: center.x + flat * Math.cos(heading), y: center.y + flat * Math.sin(heading) };
    Plotly.relayout(cloud, { "scene.camera": { center, eye: { ...moved, z: center.z + reach * Math.sin(pitch) } } });
  };
  const moves = {
    ArrowLeft: [0.2, 0, 1], ArrowRight: [-0.2, 0, 1], ArrowUp: [0, -0.15, 1], ArrowDown: [0, 0.15, 1],
    "+": [0, 0, 0.8], "=": [0, 0, 0.8], "-": [0, 0, 1.25],
  };
  cloud.addEventListener("keydown", (event) => {
    if (!(event.key in moves) || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(...moves[event.key]);
  });
  cloud.addEventListener("wheel", (event) => {
    event.stopPropagation(); // Or Plotly would keep the page from scrolling.
    if (!event.ctrlKey) return;
    event.preventDefault();
    move(0, 0, Math.exp(Math.max(-0.25, Math.min(0.25, event.deltaY / 100))));
  }, { capture: true, passive: false });
  document.getElementById("nearer").addEventListener("click", () => move(...moves["+"]));
  document.getElementById("farther").addEventListener("click", () => move(...moves["-"]));

  scenePicker.append(...data.scenes.map(({ name }) => new Option(name)));
  for (const control of [scenePicker, viewPicker, cutaway]) control.addEventListener("change", draw);
  addEventListener("pageshow", () => setTimeout(() => data.scenes[scenePicker.selectedIndex] === drawn || draw()));
  draw().then(() => {
    resizing.observe(cloud);
    cloud.on("plotly_legenddoubleclick", () => false);
    cloud.on("plotly_legendclick", ({ data, curveNumber }) => {
      const { name } = data[curveNumber];
      if (!hiddenNames.delete(name)) hiddenNames.add(name);
      draw();
      return false;
    });
  });
}
