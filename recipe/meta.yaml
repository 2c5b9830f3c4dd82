# The version and every range come from pyproject.toml. ci/check_channel.py checks the result against it.
{% set pyproject = load_file_data("../pyproject.toml", from_recipe_dir=True) %}
{% set project = pyproject["project"] %}

{# `name>=1,<2; marker` as conda spells it. #}
{% macro spec(requirement) -%}
  {%- set name, bound, rest = requirement.split(";")[0].partition(">=") -%}
  {{ {"torch": "pytorch"}.get(name, name) }} {{ bound }}{{ rest }}
{%- endmacro %}

package:
  name: {{ project["name"] }}
  version: {{ project["version"] }}

source:
  - path: ../src
    folder: src
  - path: ../pyproject.toml
  - path: ../README.md
  - path: ../LICENSE

build:
  number: 0
  script: {{ PYTHON }} -m pip install . --no-deps --no-build-isolation
  entry_points:
{% for name, target in project["scripts"].items() %}
    - {{ name }} = {{ target }}
{% endfor %}

requirements:
  host:
    - python {{ python }}
    - pip
{% for requirement in pyproject["build-system"]["requires"] %}
    - {{ spec(requirement) }}
{% endfor %}
  run:
    - python
{% for requirement in project["dependencies"] %}
    - {{ spec(requirement) }}
{% endfor %}
  run_constrained:
{% for requirements in project["optional-dependencies"].values() %}
  {% for requirement in requirements if not requirement.startswith("burnish[") %}
    {% set oldest_minor = requirement.partition("python_version >= '3.")[2].rstrip("'") or "0" %}
    {% if (python or "3.10").split(".")[1].split(" ")[0] | int >= oldest_minor | int %}
    - {{ spec(requirement) }}
    {% endif %}
  {% endfor %}
{% endfor %}

# run_test.py, beside this file, trains a tiny model offline and runs the command line.
test:
  imports:
    - burnish

about:
  summary: "{{ project["description"] }}"
  license: {{ project["license"] }}
  license_family: Apache
  license_file: LICENSE
