const data = JSON.parse(document.getElementById("data").textContent);
const config = { responsive: true, displaylogo: false };

for (const [id, charts] of Object.entries(data.charts)) {
  for (const chart of charts) {
    const panel = document.getElementById(id).appendChild(document.createElement("div"));
    Plotly.newPlot(panel, chart.data, chart.layout, config);
  }
}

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
    return { type: "scatter3d", mode: "markers", x, y, z, name, showlegend, hoverinfo: "skip", marker: { size, ...marker } };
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
  const [scenePicker, viewPicker, cutaway] = ["scene", "view", "cutaway"].map((id) => document.getElementById(id));
  const draw = () => {
    const scene = data.scenes[scenePicker.selectedIndex];
    const view = scene.views.find(({ title }) => title === viewPicker.value) ?? scene.views[0];
    viewPicker.replaceChildren(...scene.views.map(({ title }) => new Option(title, title, false, title === view.title)));
    const hidden = { visible: false };
    const camera = { eye: { x: -0.8, y: -1.3, z: 1.4 } };
    Plotly.react("cloud", traces(scene, view, cutaway.checked), {
      scene: { aspectmode: "data", xaxis: hidden, yaxis: hidden, zaxis: hidden, camera },
      legend: { itemsizing: "constant", font: { size: 14 }, y: 0.5 },
      margin: { l: 0, r: 0, t: 0, b: 0 },
      uirevision: scenePicker.selectedIndex + 1, // Keeps the camera while the view changes.
    }, config);
  };
  scenePicker.append(...data.scenes.map(({ name }) => new Option(name)));
  for (const control of [scenePicker, viewPicker, cutaway]) control.addEventListener("change", draw);
  draw();
}
