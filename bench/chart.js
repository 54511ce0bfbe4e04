/** Draws eagerd's speed against each peer, with the targets. It has its own background, so that it reads on any page. */
import * as Plot from '@observablehq/plot';
import { parseHTML } from 'linkedom';

const peers = {
  tensorflow: { label: 'TensorFlow', color: '#d9730d' },
  pytorch: { label: 'PyTorch RPC', color: '#2f6fd0' },
};
const [ink, paper] = ['#1f2328', '#ffffff'];
const margins = { marginTop: 72, marginRight: 24, marginBottom: 36, marginLeft: 196 };
const rowHeight = 58;
const times = (speed) => `${Number(speed.toPrecision(speed < 10 ? 2 : 3))}×`;

export function drawChart({ speed: workloads }) {
  const bars = workloads.flatMap(({ name, speeds, targets }) =>
    Object.entries(speeds).map(([peer, speed]) => {
      return { name, ...peers[peer], speed, target: targets.find((target) => target.peer === peer)?.speed };
    }),
  );
  if (bars.length === 0) throw new Error('There is nothing to draw, since no workload ran on both eagerd and a peer.');
  const names = [...new Set(bars.map(({ name }) => name))];
  const extent = bars.flatMap(({ speed, target = 1 }) => [1, speed, target]);
  const domain = [Math.min(...extent) / 1.6, Math.max(...extent) * 1.6];
  const row = { fy: 'name', y: 'label' };
  const targeted = bars.filter(({ target }) => target);
  const heading = (text, options) =>
    Plot.text([text], { frameAnchor: 'top-left', fy: () => names[0], dx: 20 - margins.marginLeft, ...options });

  const chart = Plot.plot({
    document: parseHTML('<html></html>').document,
    ariaLabel: `eagerd's speed: ${bars.map(({ name, speed, label }) => `${name} ${times(speed)} ${label}`).join(', ')}`,
    width: 760,
    height: margins.marginTop + rowHeight * names.length + margins.marginBottom,
    ...margins,
    x: { type: 'log', domain },
    y: { domain: Object.values(peers).map(({ label }) => label), axis: null, padding: 0.18 },
    fy: { domain: names, axis: null, paddingInner: 0.22 },
    marks: [
      heading("eagerd's speed, as a multiple of each peer's", { dy: -56, fontSize: 17, fontWeight: 600 }),
      heading('Right of 1×, eagerd is faster. Black ticks are targets, and the scale is logarithmic.', { dy: -32 }),
      Plot.axisX(ticksWithin(domain), { text: times, label: null }),
      Plot.gridX(ticksWithin(domain)),
      Plot.text(names, { fy: (name) => name, frameAnchor: 'left', dx: 20 - margins.marginLeft, fontWeight: 600 }),
      Plot.text(bars, { ...row, text: 'label', frameAnchor: 'left', textAnchor: 'end', dx: -8, fontSize: 12 }),
      Plot.barX(bars, { ...row, x1: 1, x2: 'speed', fill: 'color' }),
      Plot.ruleX([1], { strokeOpacity: 0.45 }),
      Plot.tickX(targeted, { ...row, x: 'target', strokeWidth: 3, inset: -2 }),
      Plot.text(bars, {
        ...row,
        x: ({ speed, target = 1 }) => Math.max(1, speed, target),
        text: ({ speed, target }) => (speed < target ? `${times(speed)}, missed` : times(speed)),
        textAnchor: 'start',
        dx: 7,
      }),
    ],
  });
  chart.setAttribute('xmlns', 'http://www.w3.org/2000/svg');
  chart.setAttribute('color', ink);
  chart.setAttribute('font-size', 13);
  chart.insertAdjacentHTML('afterbegin', `<rect width="100%" height="100%" rx="8" fill="${paper}"></rect>`);
  return `${chart.outerHTML}\n`;
}

function ticksWithin([least, most]) {
  const ticks = [0.01, 0.1, 1, 10, 100].flatMap((power) => [power, 2 * power, 5 * power]);
  return ticks.filter((tick) => tick >= least && tick <= most);
}
