// Figures as text.

export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (value) =>
  value == null ? NONE : (value < 100_000 ? whole : compact).format(value);

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(share * 100)}%` : NONE);

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 60) return `${Math.max(seconds, 0).toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172_800) return `${(seconds / 3600).toFixed(1)} h`;
  return `${Math.floor(seconds / 86_400)} days`;
}

export function moment(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

export const sum = (items, valueOf = (item) => item) =>
  items.reduce((total, item) => total + valueOf(item), 0);
