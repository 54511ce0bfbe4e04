export class Hang extends Error {}

export async function within(milliseconds, promise, what) {
  let timer;
  const hung = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Hang(`This hangs: ${JSON.stringify(what)}`)), milliseconds);
  });
  return Promise.race([promise, hung]).finally(() => clearTimeout(timer));
}
