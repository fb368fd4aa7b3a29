// The page's place is in the URL's fragment, as in `#jobs?state=failed`, so a reload keeps it.

export function queryOf(parameters) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query && `?${query}`;
}

export const linkTo = (page, parameters = {}) => `#${page}${queryOf(parameters)}`;

export function currentPlace() {
  const [page, ...query] = location.hash.slice(1).split("?");
  return { page, parameters: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

/** Change the address without showing the page anew. */
export const notePlace = (page, parameters) => history.replaceState(null, "", linkTo(page, parameters));
