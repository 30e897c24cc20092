"""Reading Prometheus's text format."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        families = text_string_to_metric_families(response.raise_for_status().text)
        self.samples = [sample for family in families for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def values(self, name, **labels):
        return [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def value(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value
